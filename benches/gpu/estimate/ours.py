"""Compiles a step with firesteel's backend as a user would, and counts its plans."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch

from firesteel import driver, runtime
from firesteel.backend import backend
from firesteel.context.session import Session
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Call, Plan, View, leaves, names_in
from firesteel.reporting.costs import traffic
from firesteel.runtime import chunks
from firesteel.runtime.gpu import CudaKernel
from firesteel.runtime.linked import Fixed, Sizes

from . import machine_code
from .counts import Estimate, Launch, least_bytes


class _Counted(BaseException):
    """Ends the step once it is compiled, since it cannot run."""


class _Plans(dict[int, Plan]):
    """An observer, which keeps the plan of each program."""

    def compiled(self, program, gm, plan, kernel_texts) -> None:
        self[id(program)] = plan

    def cut(self, instances) -> None:
        pass


def estimate(model: Callable, step: Callable[[Callable], object], **options: object) -> Estimate:
    """`step` calls its argument as it would the model."""
    plans, linked = _Plans(), []

    def link(partition, blocks, replays):
        linked.extend([partition, blocks])
        raise _Counted

    lean = {}

    def load(graph) -> None:
        graph.run = None
        lean[id(graph.program)] = graph.lean.program if graph.lean else graph.program

    torch.compiler.reset()
    with (
        patch.object(backend, "session", Session(observer=plans)),
        patch.object(driver, "_link", link),
        patch("firesteel.aot.graphs.ProgramGraph.load", load),
        contextlib.suppress(_Counted),
    ):
        step(torch.compile(model, backend=backend, fullgraph=True, dynamic=False, options=options))
    partition, blocks = linked
    # Logits that are returned beside a loss get no gradient, so the lean backward is what runs.
    programs = [lean[id(p)] for use in partition.call.uses for p in blocks[use.block].programs]
    parts = [_of_program(program, plans) for program in programs]
    sums = [*_sums_of_gradients(partition, blocks)]
    launches = [launch for part in parts for launch in part.launches]
    return Estimate(launches + sums, sum(part.least_bytes for part in parts))


def _sums_of_gradients(partition, blocks) -> Iterator[Launch]:
    """Autograd adds up the gradients of a tensor that several blocks take."""
    seen = Counter()
    for use in partition.call.uses:
        if len(blocks[use.block].programs) < 2:
            continue
        for operand, x in zip(use.inputs, partition.blocks[use.block].examples()):
            if getattr(x, "requires_grad", False) and not isinstance(operand, Fixed | Sizes):
                if seen[operand]:
                    size = x.numel() * x.element_size()
                    yield Launch("autograd's add", "fallback", {"a": 2 * size}, {"b": size})
                seen[operand] += 1


def _of_program(program: runtime.Program, plans: _Plans) -> Estimate:
    plan, launches, inside = plans[id(program)], [], []
    actions = {step.position: program.actions[step.action] for step in program.steps}
    for position, step in enumerate(plan.steps):
        if isinstance(step, Call) and step.target is chunks.in_chunks:
            body, rows, cut, _ = step.args
            inside += [_of_program(body, plans)] * -(-plan.hint(cut[0].sizes[0]) // rows)
            launches.append(Launch("", "library", *traffic(plan, step)))
        elif isinstance(step, Kernel):
            run, facts = actions[position], (traffic(plan, step), plan.hint(step.points))
            launches.append(_kernel(run.kernel, program.constants[run.kernel], *facts, run.numbers))
        elif isinstance(step, Call) and isinstance(step.target, CudaKernel):
            sizes = [plan.hint(x.numel) for x in leaves(step.args) if isinstance(x, View)]
            elements = sum(sizes) * len(step.writes) // len(sizes)
            launch = _kernel(step.op, step.target, traffic(plan, step), elements)
            # Attention and matmuls are bound by arithmetic, whoever wrote them.
            launches.append(launch if "foreach" in step.op else launch._replace(kind="library"))
        elif isinstance(step, Call) and step.kind in ("library", "fallback"):
            launches.append(Launch(step.op, step.kind, *traffic(plan, step)))
    least = least_bytes(launches, {plan.storage(name) for name in names_in(plan.outputs)})
    launches = [x for x in launches if x.name] + [x for part in inside for x in part.launches]
    return Estimate(launches, least + sum(part.least_bytes for part in inside))


def _kernel(name: str, kernel: CudaKernel, moved: tuple, elements: int, numbers=()) -> Launch:
    given = dict.fromkeys(kernel.tensors, 0) | dict(zip(kernel.numbers, numbers))
    variant = next(x for x in kernel.variants if eval(x.condition, given))
    programs, binary = eval(variant.programs, given), variant.binary
    code = machine_code.read(binary.cubin, programs // 2)
    return Launch(name, "kernel", *moved, elements, programs, binary.threads, code)
