"""The gradient of `embedding_bag`. Its forward is ATen's, which fetches rows ahead of their use."""

import torch

from ...ir.kernel import Index
from ...ir.math import maximum
from ...ir.plan import View
from ..draft import Decline
from ..indexing import OUT_OF_BOUNDS, coordinate
from ..op import Family, Op
from ..scattering import Sent, summed_repeatably
from ..shapes import require_ordered, require_sizes

lowers = Family()

_SUM, _MEAN, _MAX = 0, 1, 2


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    op: Op,
    grad: View,
    indices: View,
    offsets: View,
    offset2bag: View,
    bag_size: View,
    maximum_indices: View,
    rows: Index,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: View | None,
    padding_idx: int = -1,
) -> View:
    if scale_by_frequency or sparse or mode not in (_SUM, _MEAN, _MAX) or indices.rank != 1:
        raise Decline
    if 0 in (*grad.sizes, *indices.sizes) or (weights and mode != _SUM):
        raise Decline
    (count,), (bags, width) = indices.sizes, grad.sizes
    require_sizes(op, weights.sizes if weights else (count,), (count,))
    require_ordered(op, (bags, offsets.sizes[0]))
    if mode != _SUM:
        require_ordered(op, (bags, bag_size.sizes[0]))
    if mode == _MAX:
        return _to_the_maxima(op, grad, bag_size, maximum_indices, rows)
    bag_of = _bags(op, offsets, count)

    def send() -> Sent:
        loop = op.loop((count, width), inner=[0])
        at, column = loop.index
        number = loop.load(bag_of, [at])
        is_counted = (number >= 0) & (number < bags) & (loop.load(indices, [at]) != padding_idx)
        bag = loop.bind(number, bags)
        value = loop.load(grad, [bag, column], is_counted)
        if weights:
            value = value * loop.load(weights, [at])
        if mode == _MEAN:
            value = value * (1 / maximum(loop.load(bag_size, [bag], is_counted), 1).to(value.dtype))
        row = coordinate(loop, indices, [at], rows, OUT_OF_BOUNDS)
        return Sent(loop, [row, column], value, is_counted)

    return summed_repeatably(op, 0, send)


def _to_the_maxima(op: Op, grad: View, bag_size: View, chosen: View, rows: Index) -> View:
    """Sends each element of the gradient to the row that had its bag's maximum."""
    require_sizes(op, chosen.sizes, grad.sizes)

    def send() -> Sent:
        loop = op.loop(grad.sizes, inner=[0, 1])
        bag, column = loop.index
        row = coordinate(loop, chosen, [bag, column], rows, OUT_OF_BOUNDS)
        return Sent(loop, [row, column], loop.read(grad), loop.load(bag_size, [bag]) != 0)

    return summed_repeatably(op, 0, send)


def _bags(op: Op, offsets: View, count: Index) -> View:
    """Numbers the bag of each index. The forward's `offset2bag` is often left empty."""
    starts = op.copy(op.temporary([count], torch.int64), 0)
    loop = op.loop(offsets.sizes, inner=[0])
    start = loop.read(offsets).to(torch.int64)
    loop.scatter(
        starts, loop.value(1), [loop.bind(start, count)], "add", (start >= 0) & (start < count)
    )
    numbers = op.temporary([count], torch.int64)
    loop = op.loop([count], inner=[0])
    loop.store(numbers, loop.scan("add", loop.read(starts)) - 1)
    return numbers
