"""Padding with a number, by reflection and by replication. A negative width crops."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from ..._core.index import maximum, minimum, proves_le
from ...ir.kernel import Index
from ...ir.math import where
from ...ir.plan import View
from ...ir.value import Value
from ..draft import TensorOrScalar
from ..loop import Loop, both
from ..numbers import require_fit
from ..op import Family, Op
from ..readers import feeds_no_kernel, feeds_only_kernels
from ..scattering import Sent, scattered
from ..shapes import require_ordered, require_sizes, typical

lowers = Family()

# Each element at the ends of a row takes a store of its own.
_MOST_ENDS, _SHORTEST_ROW = 16, 16

# From a position that may lie outside a dim, and that dim's size, to the position it stands for.
Fold = Callable[[Index, Index], Index]


def _widths(x: View, pad: Sequence[Index]) -> dict[int, tuple[Index, Index]]:
    return {x.rank - 1 - at: pair for at, pair in enumerate(zip(pad[::2], pad[1::2]))}


@lowers("constant_pad_nd")
def constant_pad(op: Op, x: View, pad: Sequence[Index], value: TensorOrScalar = 0) -> View:
    require_fit(op, value, x.dtype)
    only_appends = all(
        before == 0 and proves_le(0, after) for before, after in _widths(x, pad).values()
    )
    if op.runs_on.pads_matmuls and only_appends and not feeds_only_kernels(op.node):
        return _appended(op, x, value)

    def element(loop: Loop, point: Sequence[Index]) -> Value:
        at, inside = list(point), loop.value(True, torch.bool)
        for dim, (before, _) in _widths(x, pad).items():
            at[dim], inside_dim = loop.within(at[dim] - before, x.sizes[dim])
            inside = both(inside, inside_dim)
        inner, fill = loop.load(x, at, inside), loop.read(value, x.dtype)
        is_zero = fill.constant == 0 and math.copysign(1, fill.constant) > 0
        return inner if is_zero else where(inside, inner, fill)

    return _padded(op, x, pad, element)


def _padded(
    op: Op, x: View, pad: Sequence[Index], element: Callable[[Loop, Sequence[Index]], Value]
) -> View:
    """Fills the result. Where it is stored, each row is a plain copy and a few elements more."""
    result, (before, after) = op.output(), _widths(x, pad).get(x.rank - 1, (0, 0))
    if isinstance(before, int) and isinstance(after, int) and before + after > 0:
        is_long = typical(op, x.sizes[-1]) >= _SHORTEST_ROW and proves_le(2, x.sizes[-1])
        is_plain = min(before, after) >= 0 and x.strides[-1] == result.strides[-1] == 1
        if is_long and is_plain and op.runs_on.pads_by_rows and feeds_no_kernel(op.node):
            if before + after > _MOST_ENDS:
                return _in_three_parts(op, (before, x.sizes[-1], after), element)
            loop = op.loop((*result.sizes[:-1], x.sizes[-1]), inner=[-1])
            *row, column = loop.index
            ends = [*range(before), *[x.sizes[-1] + before + at for at in range(after)]]
            for position in (before + column, *ends):
                loop.store(result, element(loop, [*row, position]), [*row, position])
            return result
    loop = op.loop()
    return loop.write(element(loop, loop.index))


def _in_three_parts(
    op: Op, lengths: Sequence[Index], element: Callable[[Loop, Sequence[Index]], Value]
) -> View:
    """Fills the rows' starts, middles and ends apart, so that no vector needs a mask."""
    result = op.output()
    for start, length in zip(itertools.accumulate(lengths, initial=0), lengths):
        loop = op.loop((*result.sizes[:-1], length))
        if length != 0:
            point = [*loop.index[:-1], start + loop.index[-1]]
            loop.store(result, element(loop, point), point)
    return result


def _appended(op: Op, x: View, value: TensorOrScalar) -> View:
    """Pads by a plain copy, which the kernel that makes `x` can take in, and a fill of the rest."""
    inside = op.output()
    for dim, size in enumerate(x.sizes):
        op.copy(inside.narrowed(dim, size, inside.sizes[dim] - size), value)
        inside = inside.narrowed(dim, 0, size)
    op.copy(inside, x)
    return op.output()


def _reflected(position: Index, size: Index) -> Index:
    position = maximum(position, -position)
    return minimum(position, 2 * (size - 1) - position)


def _replicated(position: Index, size: Index) -> Index:
    return minimum(maximum(position, 0), size - 1)


def _edge_padding(name: str, fold: Fold) -> None:
    def check(op: Op, x: View, pad: Sequence[Index]) -> None:
        for dim, widths in _widths(x, pad).items():
            for width in widths if fold is _reflected else [0]:
                require_ordered(op, (maximum(width, 0) + 1, x.sizes[dim]))

    def source(loop: Loop, x: View, pad: Sequence[Index], point: Sequence[Index]) -> list[Index]:
        at = list(point)
        for dim, widths in _widths(x, pad).items():
            if widths != (0, 0):
                folded = fold(at[dim] - widths[0], x.sizes[dim])
                is_inside = proves_le(0, at[dim] - widths[0]) and proves_le(
                    at[dim] - widths[0] + 1, x.sizes[dim]
                )
                at[dim] = (
                    at[dim] - widths[0]
                    if is_inside
                    else loop.bind(loop.value(folded), x.sizes[dim])
                )
        return at

    @lowers(*[f"{name}_pad{rank}d" for rank in (1, 2, 3)])
    def forward(op: Op, x: View, pad: Sequence[Index]) -> View:
        check(op, x, pad)
        return _padded(op, x, pad, lambda loop, point: loop.load(x, source(loop, x, pad, point)))

    @lowers(*[f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)])
    def backward(op: Op, grad: View, x: View, pad: Sequence[Index]) -> View:
        check(op, x, pad)
        widths = _widths(x, pad)
        padded = [size + sum(widths.get(dim, ())) for dim, size in enumerate(x.sizes)]
        require_sizes(op, grad.sizes, padded)

        def send() -> Sent:
            loop = op.loop(grad.sizes, inner=widths)
            return Sent(loop, source(loop, x, pad, loop.index), loop.read(grad))

        return scattered(op, 0, send, "add")


_edge_padding("reflection", _reflected)
_edge_padding("replication", _replicated)
