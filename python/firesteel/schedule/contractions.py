"""Moves pointwise kernels into the contractions beside them, where the target has such a kernel."""

from collections import defaultdict
from dataclasses import replace

from ..ir.contraction import over_elements
from ..ir.kernel import Kernel
from ..ir.plan import Contraction, Plan, Step, View, names_in, reads, writes
from ..ir.target import Targets


def fuse_operands(plan: Plan, targets: Targets) -> Plan:
    """Turns a kernel that only fills an operand into that operand's formula.

    It comes before `fuse`, which would give such a kernel other work.
    """
    if not any(isinstance(step, Contraction) for step in plan.steps):
        return plan
    readers, writers = _uses(plan)
    steps: list[Step | None] = list(plan.steps)

    def producer_of(operand: View, at: int) -> int | None:
        buffer = plan.buffers[operand.buffer]
        if buffer.source != "temporary" or readers[buffer.storage] != [at]:
            return None
        (start, *others) = writers[buffer.storage] or [at]
        if others or not isinstance(kernel := steps[start], Kernel):
            return None
        changes = (when for name in reads(kernel) for when in writers[plan.storage(name)])
        if writes(kernel) != {buffer.name} or any(start < when <= at for when in changes):
            return None
        return start if over_elements(kernel, operand, "store") else None

    for at, step in enumerate(plan.steps):
        if not isinstance(step, Contraction):
            continue
        names = [operand.buffer for operand in step.operands]
        for operand in (step.left, step.right):
            start = producer_of(operand, at) if names.count(operand.buffer) == 1 else None
            if start is not None and isinstance(formula := steps[start], Kernel):
                joined = replace(step, formulas=(*step.formulas, formula))
                if targets(step.result.device).has_kernel_for(plan, joined):
                    step = steps[at] = joined
                    steps[start] = None
    return replace(plan, steps=tuple(filter(None, steps)))


def fuse_epilogues(plan: Plan, targets: Targets) -> Plan:
    """Turns a kernel that follows a contraction, and takes each sum once, into its epilogue."""
    readers: dict[str, list[int]] | None = None
    steps: list[Step | None] = list(plan.steps)
    for at, (step, follower) in enumerate(zip(plan.steps, plan.steps[1:])):
        if not isinstance(step, Contraction) or not isinstance(follower, Kernel):
            continue
        if not _may_interleave(plan, step, follower):
            continue
        readers = readers or _uses(plan)[0]
        is_needed = readers[plan.storage(step.result.buffer)] != [at + 1]
        joined = replace(step, epilogue=follower, keeps_result=is_needed)
        if targets(step.result.device).has_kernel_for(plan, joined):
            steps[at : at + 2] = joined, None
    return replace(plan, steps=tuple(filter(None, steps)))


def _may_interleave(plan: Plan, step: Contraction, follower: Kernel) -> bool:
    """Whether the follower can take each sum while others are still being computed."""
    result = step.result
    if step.epilogue or follower.device != result.device or follower.inner:
        return False
    written = set(map(plan.storage, writes(follower)))
    if not written.isdisjoint(map(plan.storage, reads(step) | writes(step))):
        return False
    aliases = {name for name in reads(follower) if plan.storage(name) == result.buffer}
    return aliases == {result.buffer} and over_elements(follower, result, "load") is not None


def _uses(plan: Plan) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """Lists the steps that read each storage, and those that write it. The caller reads last."""
    readers: dict[str, list[int]] = defaultdict(list)
    writers: dict[str, list[int]] = defaultdict(list)
    for at, step in enumerate(plan.steps):
        for uses, names in ((readers, reads(step)), (writers, writes(step))):
            for storage in set(map(plan.storage, names)):
                uses[storage].append(at)
    for name in names_in(plan.outputs):
        readers[plan.storage(name)].append(len(plan.steps))
    return readers, writers
