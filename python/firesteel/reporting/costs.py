"""What each step of a program costs, as far as its plan says."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from .._compat.tensors.examples import example_size
from .._core.index import symbols
from ..graph.flops import node_flops
from ..ir.kernel import Index, Kernel
from ..ir.plan import Allocate, Call, Plan, Release, View, leaves
from ..runtime import Program
from .halves import HalfFacts, facts_of


@dataclass(frozen=True, slots=True)
class StepCosts:
    kind: str  # "kernel", "library", "fallback", "collective" or "wait".
    flops: dict[str, int]  # By node.
    bytes_read: int
    bytes_written: int
    # What the program has allocated and not yet freed, while the step runs.
    bytes_held: int
    code: str


@dataclass(frozen=True, slots=True)
class ProgramCosts:
    steps: dict[int, StepCosts]  # By position in the plan.
    # Of each output, whether the program allocates it.
    allocates: tuple[bool, ...]
    gpus: frozenset[torch.device]
    # By the identity of each branch or loop body, what the program holds while that runs.
    held_around: dict[int, int]
    half: HalfFacts


def costs_of(program: Program, gm: GraphModule, plan: Plan, code: dict[str, str]) -> ProgramCosts:
    held, owned = _memory(plan)
    # A node that is computed in several kernels counts once.
    uncounted = {node.name: node for node in gm.graph.nodes}
    steps = {}
    for step in program.steps:
        planned = plan.steps[step.position]
        counts = {name: node_flops(uncounted.pop(name)) for name in step.nodes if name in uncounted}
        flops = {name: example_size(count) for name, count in counts.items() if count is not None}
        assert isinstance(planned, Kernel | Call)
        kind = "kernel" if isinstance(planned, Kernel) else planned.kind
        read, written = (0, 0) if kind == "wait" else map(Counter.total, traffic(plan, planned))
        text = code.get(step.name, "")
        steps[step.position] = StepCosts(kind, flops, read, written, held[step.position], text)
    allocates = tuple(isinstance(x, View) and plan.storage(x.buffer) in owned for x in plan.outputs)
    gpus = frozenset(b.device for b in plan.buffers.values() if b.device.type == "cuda")
    around = {
        id(nested): held[position]
        for position, call in enumerate(plan.steps)
        if isinstance(call, Call)
        for nested in leaves(call.args)
        if isinstance(nested, Program)
    }
    return ProgramCosts(steps, allocates, gpus, around, facts_of(gm, program.role))


def _value(plan: Plan, index: Index) -> int:
    """Evaluate a size. Zero for one of which the plan has no example."""
    is_known = isinstance(index, int) or all(s.name in plan.hints for s in symbols(index))
    return max(plan.hint(index), 0) if is_known else 0


def _bytes(plan: Plan, view: View) -> int:
    """Count a view's bytes. An element that is broadcast counts once."""
    count = view.dtype.itemsize
    for size, stride in zip(view.sizes, view.strides):
        count *= min(_value(plan, size), 1) if stride == 0 else _value(plan, size)
    return count


def traffic(plan: Plan, step: Kernel | Call) -> tuple[Counter[str], Counter[str]]:
    """Count the bytes read and written in each storage: each element once, as if it were cached."""
    read: Counter[str] = Counter()
    written: Counter[str] = Counter()
    if isinstance(step, Kernel):
        points = _value(plan, step.points)
        reach: Counter[tuple[bool, str]] = Counter()
        for instr in step.accesses():
            reach[instr.op == "load", instr.attr.buffer] += points * instr.dtype.itemsize
        for (is_load, name), count in reach.items():
            whole = _bytes(plan, plan.buffers[name].view())
            (read if is_load else written)[plan.storage(name)] += min(count, whole)
        return read, written
    for x in leaves([step.args, [value for name, value in step.kwargs.items() if name != "out"]]):
        # A kernel of our own takes its result among its arguments.
        if isinstance(x, View) and not (step.kind == "library" and x.buffer in step.writes):
            read[plan.storage(x.buffer)] += _bytes(plan, x)
    for name in [*leaves(step.results), *step.writes]:
        if name in plan.buffers:
            written[plan.storage(name)] += _bytes(plan, plan.buffers[name].view())
    return read, written


def _memory(plan: Plan) -> tuple[list[int], set[str]]:
    """Give the bytes held at each step, and the storages that are still held at the end."""
    sizes: dict[str, int] = {}
    names: dict[str, set[str]] = {}
    held, total = [], 0
    for step in plan.steps:
        if isinstance(step, Allocate) and step.reuses is not None:
            if (old := plan.storage(step.reuses)) in sizes:
                sizes[step.buffer], names[step.buffer] = sizes.pop(old), {step.buffer}
        elif isinstance(step, Allocate | Call):
            made = [step.buffer] if isinstance(step, Allocate) else leaves(step.results)
            for buffer in filter(None, map(plan.buffers.get, made)):
                if buffer.storage == buffer.name:
                    sizes[buffer.name] = _bytes(plan, buffer.view())
                    total += sizes[buffer.name]
                names.setdefault(buffer.storage, set()).add(buffer.name)
        elif isinstance(step, Release):
            for name in step.names:
                if (storage := plan.storage(name)) in sizes:
                    names[storage].discard(name)
                    total -= 0 if names[storage] else sizes.pop(storage)
        held.append(total)
    return held, set(sizes)
