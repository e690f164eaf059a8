"""Writing or accumulating at places that tensors of indices give."""

from collections.abc import Sequence

import torch

from ...ir.kernel import Failure, Index
from ...ir.plan import View
from .. import masks
from ..draft import Decline, Scalar, TensorOrScalar
from ..indexing import OUT_OF_BOUNDS, OUT_OF_RANGE, Subscript, coordinate
from ..numbers import require_fit
from ..op import Family, Op
from ..scattering import Sender, Sent, scattered, summed_repeatably
from ..shapes import (
    at_least_1d,
    ravel,
    replaced,
    require_broadcast,
    require_ordered,
    require_sizes,
    unravel,
)

lowers = Family()

_COMBINES = {
    **{"add": "add", "sum": "add", "multiply": "mul", "prod": "mul"},
    **{"amax": "maximum", "max": "maximum", "amin": "minimum", "min": "minimum", "mean": "mean"},
}


def _require_dtype(x: View, source: TensorOrScalar) -> None:
    if isinstance(source, View) and source.dtype is not x.dtype:
        raise Decline


@lowers("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    op: Op,
    x: View,
    indices: Sequence[View | None],
    values: View,
    accumulate: bool = False,
    unsafe: bool = False,
) -> View:
    _require_dtype(x, values)
    if mask := masks.only_mask(indices):
        return masks.put(op, x, *mask, values, accumulate)
    subscript = Subscript(op, x, indices)
    require_broadcast(op, values.sizes, subscript.sizes)

    def send() -> Sent:
        loop = op.loop(subscript.sizes, inner=subscript.indexed_dims)
        return Sent(loop, subscript.coordinates(loop), loop.read(values))

    return summed_repeatably(op, x, send) if accumulate else scattered(op, x, send)


@lowers("_unsafe_masked_index_put_accumulate")
def masked_index_put(
    op: Op, x: View, mask: View, indices: Sequence[View | None], values: View
) -> View:
    _require_dtype(x, values)
    subscript = Subscript(op, x, indices)
    require_broadcast(op, values.sizes, subscript.sizes)
    require_broadcast(op, mask.sizes, subscript.sizes)

    def send() -> Sent:
        loop = op.loop(subscript.sizes, inner=subscript.indexed_dims)
        at = subscript.coordinates(loop, clamps=True)
        return Sent(loop, at, loop.read(values), loop.read(mask, torch.bool))

    return summed_repeatably(op, x, send)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce")
def scatter(
    op: Op,
    x: View,
    dim: int,
    index: View,
    source: TensorOrScalar,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> View:
    if 0 in index.sizes:
        return op.copy(op.output(), x)
    _require_dtype(x, source)
    require_fit(op, source, x.dtype)
    sizes, index = at_least_1d(x).sizes, at_least_1d(index)
    dim %= len(sizes)
    source = at_least_1d(source) if isinstance(source, View) else source
    limits = [replaced(sizes, dim, index.sizes[dim])]
    limits += [list(source.sizes)] if isinstance(source, View) else []
    for limit in limits:
        if len(limit) != index.rank:
            raise Decline
        for pair in zip(index.sizes, limit):
            require_ordered(op, pair)

    def send() -> Sent:
        loop = op.loop(index.sizes, inner=[dim])
        at = loop.at({dim: coordinate(loop, index, loop.index, sizes[dim], OUT_OF_BOUNDS)})
        if isinstance(source, View):
            return Sent(loop, at, loop.load(source, loop.index))
        return Sent(loop, at, loop.read(source, x.dtype).rounded(x.dtype))

    return scattered(op, x, send, reduce and _COMBINES[reduce], include_self)


@lowers("scatter_add")
def scatter_add(op: Op, x: View, dim: int, index: View, source: View) -> View:
    return scatter(op, x, dim, index, source, "add")


def _along(
    op: Op,
    x: View,
    dim: int,
    index: View,
    source: TensorOrScalar,
    failure: Failure,
    wraps: bool = False,
) -> Sender:
    """Sends each slice of `source` along `dim` to the slice of `x` that `index` names."""
    x, index = at_least_1d(x), at_least_1d(index)
    dim %= x.rank
    sizes = replaced(x.sizes, dim, index.sizes[0])
    if index.rank != 1:
        raise Decline
    if not wraps and isinstance(source, View):
        _require_dtype(x, source)
        require_sizes(op, at_least_1d(source).sizes, sizes, failure.error)

    def send() -> Sent:
        loop = op.loop(sizes, inner=[dim])
        chosen = coordinate(loop, index, [loop.index[dim]], x.sizes[dim], failure, wraps)
        return Sent(loop, loop.at({dim: chosen}), loop.read(source, x.dtype))

    return send


@lowers("index_copy")
def index_copy(op: Op, x: View, dim: int, index: View, source: View) -> View:
    return scattered(op, x, _along(op, x, dim, index, source, OUT_OF_RANGE))


@lowers("index_fill")
def index_fill(op: Op, x: View, dim: int, index: View, value: TensorOrScalar) -> View:
    if isinstance(value, View) and value.rank:
        raise Decline
    require_fit(op, value, x.dtype)
    return scattered(op, x, _along(op, x, dim, index, value, OUT_OF_RANGE, wraps=True))


@lowers("index_add")
def index_add(op: Op, x: View, dim: int, index: View, source: View, *, alpha: Scalar = 1) -> View:
    require_fit(op, alpha, x.dtype)
    # Where it can, ATen hands the work to `scatter_add`, which has another error.
    as_scatter = x.rank > 1 and dim % x.rank in (0, x.rank - 1) and alpha == 1
    failure = OUT_OF_BOUNDS if as_scatter and index.dtype is torch.int64 else OUT_OF_RANGE
    send = _along(op, x, dim, index, source, failure)

    def send_scaled() -> Sent:
        loop, at, value, _ = send()
        factor = loop.read(alpha, x.dtype)
        return Sent(loop, at, value & factor if x.dtype is torch.bool else value * factor)

    return scattered(op, x, send if alpha == 1 else send_scaled, "add")


@lowers("index_reduce")
def index_reduce(
    op: Op, x: View, dim: int, index: View, source: View, reduce: str, *, include_self: bool = True
) -> View:
    send = _along(op, x, dim, index, source, OUT_OF_RANGE)
    return scattered(op, x, send, _COMBINES[reduce], include_self)


@lowers("put")
def put(op: Op, x: View, index: View, source: View, accumulate: bool = False) -> View:
    _require_dtype(x, source)
    require_sizes(op, [index.numel], [source.numel], "IndexError")

    def send() -> Sent:
        loop = op.loop(index.sizes, inner=range(index.rank))
        position = coordinate(loop, index, loop.index, x.numel, OUT_OF_RANGE, wraps=True)
        value = loop.load(source, unravel(ravel(loop.index, index.sizes), source.sizes))
        return Sent(loop, unravel(position, x.sizes), value)

    return scattered(op, x, send, "add" if accumulate else None)


@lowers("embedding_dense_backward")
def embedding_backward(
    op: Op, grad: View, indices: View, rows: Index, padding_idx: Index, scale_by_frequency: bool
) -> View:
    require_sizes(op, grad.sizes[:-1], indices.sizes)
    counts = None
    if scale_by_frequency:
        counts = op.copy(op.temporary([rows], torch.int64), 0)
        loop = op.loop(indices.sizes, inner=range(indices.rank))
        row = coordinate(loop, indices, loop.index, rows, OUT_OF_RANGE)
        loop.scatter(counts, loop.value(1), [row], "add")

    def send() -> Sent:
        loop = op.loop(grad.sizes, inner=range(indices.rank))
        *at, column = loop.index
        row = coordinate(loop, indices, at, rows, OUT_OF_RANGE)
        value = loop.read(grad)
        if counts is not None:
            value = value / loop.load(counts, [row]).to(value.dtype)
        counted = None if padding_idx == -1 else loop.load(indices, at) != padding_idx
        return Sent(loop, [row, column], value, counted)

    return summed_repeatably(op, 0, send)


@lowers("masked_scatter_backward")
def masked_scatter_backward(op: Op, grad: View, mask: View, sizes: Sequence[Index]) -> View:
    """Writes the gradients of the chosen elements in order, then zeros."""
    require_broadcast(op, mask.sizes, grad.sizes)
    room = op.output().numel

    def send() -> Sent:
        loop = op.loop(grad.sizes, inner=range(grad.rank))
        chosen = loop.read(mask, torch.bool)
        taken = loop.scan("add", chosen.to(torch.int64))
        fits = taken <= room
        loop.check(fits, Failure("RuntimeError", "the mask picks more elements than there are"))
        at = unravel(loop.bind(taken - 1, room), sizes)
        return Sent(loop, at, loop.read(grad), chosen & fits)

    return scattered(op, 0, send)
