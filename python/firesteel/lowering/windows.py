"""A kernel that combines, for each element of its result, a box of another tensor's elements."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._core.index import maximum
from ..ir.kernel import Index
from ..ir.math import apply
from ..ir.plan import View, product
from ..ir.value import Value
from .draft import Decline
from .loop import both
from .op import Op

# A larger window is swept by inner loops.
MOST_UNROLLED = 27


class Axis(NamedTuple):
    """The positions along one dim that each coordinate of the result looks at."""

    extent: Index  # Positions outside this range are left out.
    length: Index  # The most that one coordinate has.
    start: Callable[[Index], Index]
    step: int = 1
    end: Callable[[Index], Index] | None = None  # Where some have fewer than `length`.


def sliding(extent: Index, size: int, stride: int, padding: int, dilation: int = 1) -> Axis:
    return Axis(extent, size, lambda at: at * stride - padding, dilation)


def covering(extent: Index, size: int, stride: int, padding: int) -> Axis:
    """Builds the axis of those of `extent` sliding windows that hold an element."""
    return Axis(
        extent,
        -(-size // stride),
        lambda at: (at + padding - size) // stride + 1,
        end=(lambda at: (at + padding) // stride + 1) if size % stride else None,
    )


def adaptive(extent: Index, parts: Index) -> Axis:
    """Cuts `extent` into even shares, rounded outward.

    Swapped, gives those that hold an element.
    """
    parts = maximum(parts, 1)
    if extent % parts == 0:
        return Axis(extent, extent // parts, lambda at: at * (extent // parts))

    def start(at: Index) -> Index:
        return at * extent // parts

    def end(at: Index) -> Index:
        return ((at + 1) * extent + parts - 1) // parts

    if isinstance(extent, int) and isinstance(parts, int):
        longest = max(-(-(at * extent % parts + extent) // parts) for at in range(parts))
        return Axis(extent, longest, start, end=end)
    return Axis(extent, (extent + 2 * parts - 2) // parts, start, end=end)


class Tap(NamedTuple):
    """One place in the window."""

    positions: Sequence[Index]  # One for each axis. They may lie outside the tensor.
    coordinates: Sequence[Index]  # One for each dim, and good where `inside` holds.
    inside: Value


class SlidingWindow:
    """A loop over `sizes`, whose last dims go with the axes."""

    def __init__(self, op: Op, sizes: Sequence[Index], axes: Sequence[Axis]) -> None:
        counts = [axis.length for axis in axes]
        area = product(counts)
        unrolls = isinstance(area, int) and 0 < area <= MOST_UNROLLED
        swept = [] if unrolls else counts
        rank = len(sizes)
        self.loop = op.loop([*sizes, *swept], inner=range(rank, rank + len(swept)))
        self.batch = self.loop.index[: rank - len(axes)]
        self.point = self.loop.index[rank - len(axes) : rank]
        self._axes = axes
        self._offsets: list[Sequence[Index]] = (
            [range(count) for count in counts]  # type: ignore[arg-type]
            if unrolls
            else [[offset] for offset in self.loop.index[rank:]]
        )

    def starts(self) -> list[Index]:
        return [axis.start(at) for axis, at in zip(self._axes, self.point)]

    def taps(self, starts: Sequence[Index] | None = None) -> list[Tap]:
        lines = [
            [self._along(axis, at, start + offset * axis.step) for offset in offsets]
            for axis, at, start, offsets in zip(
                self._axes, self.point, starts or self.starts(), self._offsets
            )
        ]
        taps = []
        for chosen in itertools.product(*lines):
            positions, coordinates, masks = zip(*chosen)
            taps.append(Tap(positions, [*self.batch, *coordinates], functools.reduce(both, masks)))
        return taps

    def load(self, tensor: View, tap: Tap) -> Value:
        return self.loop.load(tensor, tap.coordinates, tap.inside)

    def combine(self, how: str, values: Sequence[Value]) -> Value:
        """Combines over the whole window, given a value for each tap."""
        return self.loop.reduce(how, functools.reduce(functools.partial(apply, how), values))

    def _along(self, axis: Axis, at: Index, position: Index) -> tuple[Index, Index, Value]:
        coordinate, inside = self.loop.within(position, axis.extent)
        if axis.end is not None:
            inside = both(inside, self.loop.less(position, axis.end(at)))
        return position, coordinate, inside


def per_axis(rank: int, *settings: Sequence[int]) -> list[tuple[int, ...]]:
    """Lists, for each axis, its entry of every setting. A single entry serves all axes."""
    if not all(isinstance(entry, int) for setting in settings for entry in setting):
        raise Decline
    return [tuple([setting[dim % len(setting)] for setting in settings]) for dim in range(rank)]
