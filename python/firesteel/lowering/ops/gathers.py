"""Reading at places that tensors of indices give."""

from collections.abc import Sequence

import torch

from ...ir.kernel import Failure, Index
from ...ir.math import where
from ...ir.plan import Argument, View
from .. import masks
from ..draft import Decline, Scalar
from ..indexing import OUT_OF_BOUNDS, OUT_OF_RANGE, Subscript, coordinate
from ..op import Family, Op
from ..shapes import at_least_1d, broadcast_sizes, require_broadcast, require_ordered, unravel

lowers = Family()


@lowers("embedding")
def embedding(
    op: Op, weight: View, indices: View, *backward_options: Argument, **more: Argument
) -> View:
    loop = op.loop()
    *at, column = loop.index
    row = coordinate(loop, indices, at, weight.sizes[0], OUT_OF_RANGE)
    return loop.write(loop.load(weight, [row, column]))


@lowers("gather.default")
def gather(op: Op, x: View, dim: int, index: View, *, sparse_grad: bool = False) -> View:
    if 0 in index.sizes:
        return op.output()
    x, index = at_least_1d(x), at_least_1d(index)
    dim %= x.rank
    for other in set(range(x.rank)) - {dim}:
        require_ordered(op, (index.sizes[other], x.sizes[other]))
    loop = op.loop(index.sizes)
    chosen = coordinate(loop, index, loop.index, x.sizes[dim], OUT_OF_BOUNDS)
    loop.store(at_least_1d(op.output()), loop.load(x, loop.at({dim: chosen})))
    return op.output()


@lowers("index_select.default")
def index_select(op: Op, x: View, dim: int, index: View) -> View:
    x, result = at_least_1d(x), at_least_1d(op.output())
    dim %= x.rank
    loop = op.loop(result.sizes)
    # ATen has a kernel of its own for dim 1, with another error.
    failure = OUT_OF_BOUNDS if dim == 1 else OUT_OF_RANGE
    chosen = coordinate(loop, at_least_1d(index), [loop.index[dim]], x.sizes[dim], failure)
    loop.store(result, loop.load(x, loop.at({dim: chosen})))
    return op.output()


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(op: Op, x: View, indices: Sequence[View | None]) -> View:
    if mask := masks.only_mask(indices):
        return masks.picked(op, x, *mask)
    subscript = Subscript(op, x, indices)
    loop = op.loop()
    return loop.write(loop.load(x, subscript.coordinates(loop)))


@lowers("masked_select.default")
def masked_select(op: Op, x: View, mask: View) -> View:
    if mask.dtype is not torch.bool:
        raise Decline
    sizes = broadcast_sizes(op, x.sizes, mask.sizes)
    whole_x, whole_mask = (
        t if [*t.sizes] == sizes else op.copy(op.temporary(sizes, t.dtype), t) for t in (x, mask)
    )
    return masks.picked(op, whole_x, 0, whole_mask)


@lowers("_unsafe_masked_index")
def masked_index(op: Op, x: View, mask: View, indices: Sequence[View | None], fill: Scalar) -> View:
    subscript = Subscript(op, x, indices)
    require_broadcast(op, subscript.sizes, op.output().sizes)
    if len(subscript.sizes) != op.output().rank:
        raise Decline
    loop = op.loop()
    chosen = loop.read(mask, torch.bool)
    element = loop.load(x, subscript.coordinates(loop, clamps=True), chosen)
    return loop.write(where(chosen, element, loop.read(fill, x.dtype)))


@lowers("take")
def take(op: Op, x: View, index: View) -> View:
    loop = op.loop()
    position: Index = coordinate(loop, index, loop.index, x.numel, OUT_OF_RANGE, wraps=True)
    return loop.write(loop.load(x, unravel(position, x.sizes)))


@lowers("masked_scatter")
def masked_scatter(op: Op, x: View, mask: View, source: View) -> View:
    """Gives each chosen element the next one of the source."""
    if source.dtype is not x.dtype or mask.dtype is not torch.bool:
        raise Decline
    result = op.output()
    require_broadcast(op, mask.sizes, result.sizes)
    loop = op.loop(inner=range(result.rank))
    chosen = loop.read(mask)
    taken = loop.scan("add", chosen.to(torch.int64))
    is_left = taken <= source.numel
    loop.check(
        is_left, Failure("RuntimeError", "the source has fewer elements than the mask picks")
    )
    at = unravel(loop.bind(taken - 1, source.numel), source.sizes)
    return loop.write(where(chosen, loop.load(source, at, chosen & is_left), loop.read(x)))
