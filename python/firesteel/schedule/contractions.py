"""Moves pointwise kernels into the contractions beside them, where the target has such a kernel."""

from collections import defaultdict
from dataclasses import replace

from .._core.index import bounds
from ..ir.contraction import over_elements
from ..ir.kernel import Index, Kernel
from ..ir.plan import Buffer, Call, Contraction, Plan, Step, View, names_in, product, reads, writes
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
    """Turns a kernel that follows a contraction, and takes each sum once, into its epilogue.

    A kernel that fills a part of a buffer, as for `cat`, may come from further down.
    """
    if not any(isinstance(step, Contraction) for step in plan.steps):
        return plan
    readers, writers = _uses(plan)
    steps: list[Step | None] = list(plan.steps)
    for at, step in enumerate(plan.steps):
        if not isinstance(step, Contraction):
            continue
        reading = readers[plan.storage(step.result.buffer)]
        if not reading or reading[0] == len(steps):
            continue
        if not isinstance(follower := steps[first := reading[0]], Kernel):
            continue
        if first > at + 1:
            is_part = any(len(writers[plan.storage(name)]) > 1 for name in writes(follower))
            between = filter(None, steps[at + 1 : first])
            if not is_part or not all(_may_overtake(plan, follower, x) for x in between):
                continue
        if not _may_interleave(plan, step, follower):
            continue
        joined = replace(step, epilogue=follower, keeps_result=len(reading) > 1)
        if targets(step.result.device).has_kernel_for(plan, joined):
            steps[at], steps[first] = joined, None
    return replace(plan, steps=tuple(filter(None, steps)))


def _may_overtake(plan: Plan, kernel: Kernel, earlier: Step) -> bool:
    if isinstance(earlier, Call) and (not earlier.pure or earlier.kind == "collective"):
        return False
    filled = [plan.buffers[name] for name in writes(kernel)]
    if any(buffer.source != "temporary" for buffer in filled):
        return False
    # Its buffers will be allocated earlier too, so their sizes must be known.
    needed = reads(kernel) | (names_in([buffer.view() for buffer in filled]) - writes(kernel))
    changed, seen = (set(map(plan.storage, names)) for names in (writes(earlier), reads(earlier)))
    if not changed.isdisjoint(map(plan.storage, needed)):
        return False
    return all(
        buffer.storage not in seen
        and (buffer.storage not in changed or _fill_apart(plan, kernel, earlier, buffer))
        for buffer in filled
    )


def _fill_apart(plan: Plan, kernel: Kernel, other: Step, buffer: Buffer) -> bool:
    """Whether two steps store to different ranges of one dim of a buffer."""
    if not isinstance(other, Kernel):
        return False
    ours, theirs = (
        [instr for instr in x.accesses() if plan.storage(instr.attr.buffer) == buffer.storage]
        for x in (kernel, other)
    )
    if any((x.op, x.attr.buffer) != ("store", buffer.name) for x in (*ours, *theirs)):
        return False

    def is_before(a: Index, b: Index, period: int) -> bool:
        end, start = bounds(a % period)[1], bounds(b % period)[0]
        return end is not None and start is not None and end < start

    periods = [n for n in (*buffer.strides, product(buffer.sizes)) if isinstance(n, int) and n > 1]
    pairs = [(a.attr.index, b.attr.index) for a in ours for b in theirs]
    return all(any(is_before(a, b, n) or is_before(b, a, n) for n in periods) for a, b in pairs)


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
