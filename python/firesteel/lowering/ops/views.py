"""Views. Every tensor lies in memory as it does in eager, so its metadata says all there is."""

from collections.abc import Sequence

import torch

from ...ir.kernel import Index
from ...ir.layout import is_dense
from ...ir.plan import Argument, View, leaves
from ..op import Family, Op
from ..readers import feeds_only_kernels, is_read_by_address

lowers = Family()


@lowers(
    *("alias", "detach", "lift_fresh", "prims::view_of"),
    *("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"),
    *("prims::collapse_view", "prims::split_dim", "prims::squeeze"),
    *("permute", "t", "transpose", "prims::transpose", "expand", "prims::broadcast_in_dim"),
    *("slice.Tensor", "select.int", "diagonal", "unfold", "unbind"),
    *("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"),
)
def view(op: Op, base: View, *args: Argument, **kwargs: Argument) -> Argument:
    sizes = op.draft.sizes
    start = op.node.all_input_nodes[0].meta["val"].storage_offset()
    numbers = [n for x in leaves(op.example) for n in (*x.shape, *x.stride())]
    if op.node.meta.get("unbacked_bindings") or not all(map(sizes.is_defined, numbers)):
        return op.call("glue", op.target, base, *args, **kwargs)

    def window(example: torch.Tensor) -> View:
        shift = sizes.difference(example.storage_offset(), start)
        return base.restrided(sizes.indices(example.shape), sizes.indices(example.stride()), shift)

    if isinstance(op.example, torch.Tensor):
        return window(op.example)
    return tuple(map(window, op.example))


@lowers("as_strided", "prims::as_strided")
def as_strided(
    op: Op,
    base: View,
    size: Sequence[Index],
    stride: Sequence[Index],
    storage_offset: Index | None = None,
) -> Argument:
    if storage_offset is None or op.draft.buffers[base.buffer].source == "temporary":
        return view(op, base, size, stride, storage_offset)
    # The offset counts from the start of a storage, and where an input lies in its own can change.
    return op.call("glue", op.target, base, size, stride, storage_offset)


@lowers("view.dtype")
def view_as_dtype(op: Op, base: View, dtype: torch.dtype) -> Argument:
    """Views a tensor as another type.

    If only kernels see it, a copy of the bits serves, and fuses.
    """
    fuses = (
        dtype.itemsize == base.dtype.itemsize
        and torch.bool not in (dtype, base.dtype)
        and is_dense(base.sizes, base.strides)
        and feeds_only_kernels(op.node)
        and not is_read_by_address(op.node)
    )
    if not fuses:
        return op.call("glue", op.target, base, dtype)
    loop = op.loop()
    value = loop.read(base).to(base.dtype)
    return loop.write(value if dtype is base.dtype else value.bits_as(dtype))
