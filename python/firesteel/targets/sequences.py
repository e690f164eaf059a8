"""Finds the runs of CPU kernels that one native call can launch, and lays out their memory.

All that a sequence uses is allocated before it and released after it. Small buffers that live and
die inside it are no tensors: they lie in its arena, on the stack.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._core.launch import ARENA_BYTES
from ..ir.kernel import Index
from ..ir.plan import Allocate, Buffer, Let, Plan, Release, Step
from ..ir.target import Launch
from ..runtime.cpu import CpuKernel
from ..runtime.program import KernelSequence, Word

# The bytes that a sequence may allocate ahead of time, which bounds what it adds to peak memory.
# Kernels that fill more than this take long enough to hide a call from Python.
MOST_EARLY_BYTES = 1 << 15
# Python sees no signal during a sequence.
MOST_LAUNCHES = 64
_ALIGNMENT = 64


class Packed(NamedTuple):
    sequence: KernelSequence
    arguments: list[str]  # As the launcher spells them.
    in_arena: frozenset[str]  # These buffers never become tensors.


def find_sequences(plan: Plan, launches: Mapping[int, Launch]) -> list[range]:
    """The positions of each, from its first allocation to its last release."""
    found: list[range] = []
    count = early = 0
    for span, needed in _native_spans(plan, launches):
        follows = bool(found) and found[-1].stop == span.start and count < MOST_LAUNCHES
        if follows and needed is not None and early + needed <= MOST_EARLY_BYTES:
            found[-1] = range(found[-1].start, span.stop)
            count, early = count + 1, early + needed
        else:
            found.append(span)
            count, early = 1, 0
    return [span for span in found if sum(position in launches for position in span) > 1]


def _native_spans(plan: Plan, launches: Mapping[int, Launch]) -> Iterator[tuple[range, int | None]]:
    """Each CPU launch with the steps that serve it, and the bytes that those allocate."""
    steps = plan.steps
    for position in sorted(launches):
        if isinstance(launches[position].kernel, CpuKernel):
            start, stop = position, position + 1
            while start and _may_run_early(steps[start - 1]):
                start -= 1
            while stop < len(steps) and isinstance(steps[stop], Release):
                stop += 1
            fresh = [s for s in steps[start:position] if isinstance(s, Allocate) and not s.reuses]
            sizes = [_bytes_of(plan.buffers[step.buffer]) for step in fresh]
            total = sum(sizes)
            yield range(start, stop), total if isinstance(total, int) else None


def _may_run_early(step: Step) -> bool:
    return isinstance(step, Allocate) or (isinstance(step, Let) and not step.uses)


def _bytes_of(buffer: Buffer) -> Index:
    """From its first element to its last."""
    if 0 in buffer.sizes:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(buffer.sizes, buffer.strides))
    return (last + 1) * buffer.dtype.itemsize


def pack(plan: Plan, span: range, launches: Sequence[Launch]) -> Packed:
    """`launches` are those in the span."""
    steps = plan.steps[span.start : span.stop]
    # Memory passes from buffer to buffer. Once all are allocated, the last one's variable has it.
    holder: dict[str, str] = {}
    for step in reversed(steps):
        if isinstance(step, Allocate):
            holder[step.reuses or step.buffer] = holder.setdefault(step.buffer, step.buffer)
    offsets, arena_bytes = _arena(plan, steps, holder)

    # For each launch: its tensors, its integers and its floats.
    calls: list[tuple[Sequence[Index | str], ...]] = []
    for _, kernel, buffers, numbers in launches:
        assert isinstance(kernel, CpuKernel)
        held = [holder.get(name, name) for name in buffers]
        calls.append((held, numbers[: kernel.arity[1]], numbers[kernel.arity[1] :]))
    given = dict.fromkeys(
        (kind, str(x))
        for kind in range(3)
        for call in calls
        for x in call[kind]
        if not isinstance(x, int) and x not in offsets
    )
    places = {argument: at for at, argument in enumerate(given)}

    def word(kind: int, x: Index | str) -> Word:
        if isinstance(x, int):
            return None, x
        return (len(places), offsets[str(x)]) if x in offsets else (places[kind, str(x)], 0)

    kernels = tuple(
        (launch.name, tuple(word(kind, x) for kind in range(3) for x in call[kind]))
        for launch, call in zip(launches, calls)
    )
    counts = Counter(kind for kind, _ in given)
    return Packed(
        KernelSequence((counts[0], counts[1], counts[2]), kernels, arena_bytes),
        [text for _, text in given],
        frozenset(name for name, last in holder.items() if last in offsets),
    )


def _arena(plan: Plan, steps: Sequence[Step], holder: dict[str, str]) -> tuple[dict[str, int], int]:
    """The offset of each holder that lies in it, and its size."""
    released = {name for step in steps if isinstance(step, Release) for name in step.names}
    offsets, total = {}, 0
    for step in steps:
        if isinstance(step, Allocate) and not step.reuses and holder[step.buffer] in released:
            size = _bytes_of(plan.buffers[step.buffer])
            if isinstance(size, int) and total + size <= ARENA_BYTES:
                offsets[holder[step.buffer]] = total
                total += size + -size % _ALIGNMENT
    return offsets, total
