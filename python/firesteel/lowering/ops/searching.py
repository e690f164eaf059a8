"""Finding where values belong in sorted rows."""

import torch

from ..._core.index import bounds
from ...ir.math import where
from ...ir.plan import View
from ..draft import Decline, TensorOrScalar
from ..indexing import OUT_OF_BOUNDS, coordinate
from ..op import Family, Op
from ..pointwise import compared_as
from ..shapes import position_type, require_sizes

lowers = Family()


@lowers("searchsorted")
def searchsorted(
    op: Op,
    boundaries: View,
    values: TensorOrScalar,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: View | None = None,
) -> View:
    """Unrolls a binary search. It takes ATen's steps, so NaN and unsorted rows end alike."""
    if boundaries.rank == 0 or side not in (None, "left", "right") or (right and side == "left"):
        raise Decline
    length = boundaries.sizes[-1]
    if (longest := bounds(length)[1]) is None:
        raise Decline  # A kernel has no loop that runs until it is done.
    if boundaries.rank > 1:
        require_sizes(op, op.output().sizes[:-1], boundaries.sizes[:-1])
    if sorter is not None:
        require_sizes(op, sorter.sizes, boundaries.sizes)
        loop = op.loop(sorter.sizes)
        coordinate(loop, sorter, loop.index, length, OUT_OF_BOUNDS)
    dtype = compared_as(op)
    loop = op.loop()
    row = loop.index[: boundaries.rank - 1]
    value = loop.read(values, dtype).rounded(dtype)
    low, high = (loop.value(end, position_type(2 * length)) for end in (0, length))
    for _ in range(longest.bit_length()):
        middle = (low + high) >> 1
        # Once the search is over, any element will do, if there is one.
        searching = low < high
        at = loop.bind(where(searching, middle, 0), length)
        if sorter is not None:
            at = coordinate(loop, sorter, [*row, at], length, OUT_OF_BOUNDS)
        boundary = loop.load(boundaries, [*row, at], loop.less(0, length)).rounded(dtype)
        is_past = boundary > value if right or side == "right" else boundary >= value
        low, high = where(searching & ~is_past, middle + 1, low), where(is_past, middle, high)
    return loop.write(low)


@lowers("bucketize")
def bucketize(op: Op, values: TensorOrScalar, boundaries: View, **options: bool) -> View:
    if boundaries.rank != 1 or boundaries.dtype is torch.bool:
        raise Decline
    return searchsorted(op, boundaries, values, **options)  # type: ignore[arg-type]
