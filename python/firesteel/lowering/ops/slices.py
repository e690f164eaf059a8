"""A tensor with one view of it replaced: what writing to a view becomes, and a view's gradient."""

from collections.abc import Sequence
from typing import Any

from ..._core.index import dot, maximum, minimum, proves_le, var
from ...ir.kernel import Index
from ...ir.layout import is_dense, layout_of
from ...ir.math import where
from ...ir.plan import View
from ..draft import Decline
from ..loop import both
from ..op import Family, Op
from ..readers import feeds_only_kernels, is_read_by_address
from ..scattering import Sent, scattered, summed_repeatably
from ..shapes import at_least_1d, replaced, require_ordered, require_sizes, typical, unsqueezed

lowers = Family()

# A part below this share of the whole is written over a copy, which can often be done in place.
_SMALL_SHARE = 4
_TO_THE_END = 2**62


@lowers("slice_scatter")
def slice_scatter(
    op: Op,
    x: View | None,
    part: View,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: Index = 1,
) -> View:
    """Writes a tensor into a slice of a copy of `x`. Without `x`, the rest is zero."""
    result = _result(op, x)
    size = result.sizes[dim]
    start = 0 if start is None else _clamped(start, size)
    end = size if end is None else _clamped(end, size)
    require_ordered(op, (1, step))
    length = (maximum(end - start, 0) + step - 1) // step
    require_sizes(op, part.sizes, replaced(result.sizes, dim, length))
    return _with_slice(op, x, part, dim % result.rank, start, step)


@lowers("slice_backward")
def slice_backward(
    op: Op, grad: View, input_sizes: Sequence[Index], *args: Any, **kwargs: Any
) -> View:
    return slice_scatter(op, None, grad, *args, **kwargs)


@lowers("select_scatter")
def select_scatter(op: Op, x: View | None, part: View, dim: int, index: Index) -> View:
    sizes = _result(op, x).sizes
    dim %= len(sizes)
    require_ordered(op, (-sizes[dim], index, sizes[dim] - 1), "IndexError")
    require_sizes(op, part.sizes, sizes[:dim] + sizes[dim + 1 :])
    if not proves_le(0, index):
        index = index + sizes[dim] if proves_le(index, -1) else index % sizes[dim]
    return _with_slice(op, x, unsqueezed(part, dim), dim, index, 1)


@lowers("select_backward")
def select_backward(
    op: Op, grad: View, input_sizes: Sequence[Index], dim: int, index: Index
) -> View:
    return select_scatter(op, None, grad, dim, index)


@lowers("diagonal_scatter")
def diagonal_scatter(
    op: Op, x: View | None, part: View, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> View:
    result = _result(op, x)
    dims = [dim1 % result.rank, dim2 % result.rank]
    if dims[0] == dims[1]:
        raise Decline
    ordered = result.permuted([dim for dim in range(result.rank) if dim not in dims] + dims)
    *sizes, rows, columns = ordered.sizes
    *strides, down, across = ordered.strides
    row, column = max(-offset, 0), max(offset, 0)
    sizes.append(maximum(minimum(rows - row, columns - column), 0))
    require_sizes(op, part.sizes, sizes)
    diagonal = result.restrided(part.sizes, [*strides, down + across], row * down + column * across)
    return _overwritten(op, x, diagonal, part)


@lowers("diagonal_backward")
def diagonal_backward(op: Op, grad: View, input_sizes: Sequence[Index], *args: int) -> View:
    return diagonal_scatter(op, None, grad, *args)


@lowers("diag_embed")
def diag_embed(op: Op, x: View, offset: int = 0, dim1: int = -2, dim2: int = -1) -> View:
    return diagonal_scatter(op, None, x, offset, dim1, dim2)


@lowers("as_strided_scatter")
def as_strided_scatter(
    op: Op,
    x: View,
    part: View,
    size: Sequence[Index],
    stride: Sequence[Index],
    storage_offset: Index | None = None,
) -> View:
    # An offset counts from the start of a storage, and where an input lies in its own can change.
    movable = storage_offset is not None and op.draft.buffers[x.buffer].source == "input"
    if movable or not _fills_its_storage(op, x) or op.output().strides != x.strides:
        raise Decline
    window = op.output().restrided(size, stride, storage_offset or 0)
    if _may_overlap(window):
        raise Decline
    require_sizes(op, part.sizes, size)
    if 0 not in size:
        last = window.address([length - 1 for length in size])
        require_ordered(op, (0, window.offset, last, x.numel - 1))
    return _overwritten(op, x, window, part)


@lowers("unfold_backward")
def unfold_backward(
    op: Op, grad: View, input_sizes: Sequence[Index], dim: int, size: int, step: int
) -> View:
    sizes = at_least_1d(op.output()).sizes
    dim %= len(sizes)
    grad = grad if op.output().rank else unsqueezed(grad, 0)
    require_ordered(op, (size, sizes[dim]))
    require_sizes(op, grad.sizes, [*replaced(sizes, dim, (sizes[dim] - size) // step + 1), size])

    def send() -> Sent:
        loop = op.loop(grad.sizes, inner=[dim, -1] if size > step else [])
        *at, within = loop.index
        return Sent(loop, replaced(at, dim, at[dim] * step + within), loop.read(grad))

    return summed_repeatably(op, 0, send) if size > step else scattered(op, 0, send)


def _with_slice(op: Op, x: View | None, part: View, dim: int, start: Index, step: Index) -> View:
    result, length = op.output(), part.sizes[dim]
    in_place = x and op.draft.updated(x, x.narrowed(dim, start, length, step), part)
    if in_place and in_place.strides == result.strides:
        return in_place
    if length == result.sizes[dim]:
        return op.copy(result, part)
    is_small = _SMALL_SHARE * typical(op, length) < typical(op, result.sizes[dim])
    if x is not None and (is_small or not feeds_only_kernels(op.node)):
        return _overwritten(op, x, result.narrowed(dim, start, length, step), part)
    loop = op.loop()
    position = loop.index[dim] - start
    at, inside = loop.within(position // step, length)
    inside = both(inside, loop.less(position % step, 1))
    element = loop.load(part, loop.at({dim: at}), inside).rounded(result.dtype)
    return loop.write(element if x is None else where(inside, element, loop.read(x)))


def _overwritten(op: Op, x: View | None, window: View, part: View) -> View:
    result = op.copy(op.output(), 0 if x is None else x)
    op.copy(window, part)
    return result


def _result(op: Op, x: View | None) -> View:
    """Allocates the result.

    These ops keep their input's layout and copy its whole storage. Kernels copy no gaps.
    """
    loses_storage = x is not None and not _fills_its_storage(op, x) and is_read_by_address(op.node)
    if loses_storage or _may_overlap(op.output()):
        raise Decline
    return op.output()


def _fills_its_storage(op: Op, x: View) -> bool:
    """Whether the op's first argument covers all of its storage."""
    sizes = op.draft.sizes
    room = op.node.all_input_nodes[0].meta["val"].untyped_storage().nbytes()
    return (
        is_dense(x.sizes, x.strides)
        and sizes.is_defined(room)
        and sizes.index(room) == x.numel * x.dtype.itemsize
    )


def _may_overlap(tensor: View) -> bool:
    if 0 in tensor.sizes or is_dense(tensor.sizes, tensor.strides):
        return False
    dims = [dim for dim, size in enumerate(tensor.sizes) if size != 1]
    loops = [var(f"i{dim}", tensor.sizes[dim]) for dim in dims]
    return layout_of(dot(loops, [tensor.strides[dim] for dim in dims]), loops) is None


def _clamped(end: Index, size: Index) -> Index:
    """Turns one end of a slice into a position from 0 to `size`."""
    if proves_le(_TO_THE_END, end):
        return size
    if proves_le(0, end):
        return minimum(end, size)
    if proves_le(end, -1):
        return maximum(end + size, 0)
    # Its sign is known only at run time.
    return minimum(maximum(end - size * maximum(minimum(end, 0), -1), 0), size)
