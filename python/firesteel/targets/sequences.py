"""Finds the runs of CPU kernels that one native call can launch, and lays out their memory.

All that a sequence uses is allocated before it and released after it. Small buffers that live and
die inside it share one tensor, its arena.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..ir.kernel import Index
from ..ir.plan import Allocate, Buffer, Let, Plan, Release, Step
from ..runtime.cpu import CpuKernel
from ..runtime.program import KernelSequence, Word
from .request import Launch

# The bytes that a sequence may allocate ahead of time, which bounds what it adds to peak memory.
# Kernels that fill more than this take long enough to hide a call from Python.
MOST_EARLY_BYTES = 1 << 15
# Python sees no signal during a sequence.
MOST_LAUNCHES = 64
_ALIGNMENT = 64


class Packed(NamedTuple):
    sequence: KernelSequence
    arguments: list[str]  # As the launcher spells them.
    arena_bytes: int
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
            sizes = [bytes_of(plan.buffers[step.buffer]) for step in fresh]
            total = sum(sizes)
            yield range(start, stop), total if isinstance(total, int) else None


def _may_run_early(step: Step) -> bool:
    return isinstance(step, Allocate) or (isinstance(step, Let) and not step.uses)


def bytes_of(buffer: Buffer) -> Index:
    """From its first element to its last."""
    if 0 in buffer.sizes:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(buffer.sizes, buffer.strides))
    return (last + 1) * buffer.dtype.itemsize


def pack(plan: Plan, span: range, launches: Sequence[Launch], arena: str) -> Packed:
    """`launches` are those in the span, and `arena` is the variable that will hold the arena."""
    steps = plan.steps[span.start : span.stop]
    allocations = [step for step in steps if isinstance(step, Allocate)]
    # Memory passes from buffer to buffer. Once all are allocated, the last one's variable has it.
    holder: dict[str, str] = {}
    for step in reversed(allocations):
        holder[step.reuses or step.buffer] = holder.setdefault(step.buffer, step.buffer)

    released = {name for step in steps if isinstance(step, Release) for name in step.names}
    offsets: dict[str, int] = {}
    total = 0
    for step in allocations:
        size = bytes_of(plan.buffers[step.buffer])
        is_small = isinstance(size, int) and size <= MOST_EARLY_BYTES
        if step.reuses is None and holder[step.buffer] in released and is_small:
            assert isinstance(size, int)
            offsets[holder[step.buffer]] = total
            total += size + -size % _ALIGNMENT
    if len(offsets) < 2:
        offsets, total = {}, 0

    # Each argument: its kind (tensor, integer or float), its text if any, and a number to add.
    calls: list[list[tuple[int, str | None, int]]] = []
    for launch in launches:
        assert isinstance(launch.kernel, CpuKernel)
        integers = launch.kernel.arity[1]
        names = [holder.get(name, name) for name in launch.buffers]
        calls.append([(0, arena, offsets[n]) if n in offsets else (0, n, 0) for n in names])
        for number in launch.numbers[:integers]:
            calls[-1].append((1, None, number) if isinstance(number, int) else (1, str(number), 0))
        calls[-1] += [(2, str(number), 0) for number in launch.numbers[integers:]]

    given = dict.fromkeys((kind, text) for call in calls for kind, text, _ in call if text)
    ordered = sorted(given, key=lambda argument: argument[0])
    places = {argument: at for at, argument in enumerate(ordered)}
    tensors, integers, floats = (sum(kind == each for kind, _ in ordered) for each in range(3))

    def word(kind: int, text: str | None, offset: int) -> Word:
        return places[kind, text] if text else None, offset

    kernels = tuple(
        (launch.name, tuple(word(*argument) for argument in call))
        for launch, call in zip(launches, calls)
    )
    return Packed(
        KernelSequence((tensors, integers, floats), kernels),
        [text for _, text in ordered],
        total,
        frozenset(name for name, last in holder.items() if last in offsets),
    )
