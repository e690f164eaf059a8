"""Ops whose every element is one element of the input, at a place that sizes alone decide."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from ..._core.index import maximum
from ...ir.kernel import Index
from ...ir.layout import row_major
from ...ir.math import where
from ...ir.plan import Argument, View
from ..draft import Decline
from ..op import Family, Op
from ..shapes import ravel, unravel

lowers = Family()


@lowers("repeat")
def repeat(op: Op, x: View, repeats: Sequence[Index]) -> View:
    """Tiles a tensor.

    Each dim of the result is a pair of loops, so that no index needs a modulo.
    """
    result = op.output()
    added = result.rank - x.rank
    sizes: list[Index] = []
    source: list[Index] = []
    target: list[Index] = []
    dims = zip(repeats, (1,) * added + x.sizes, (0,) * added + x.strides, result.strides)
    for count, size, step, result_step in dims:
        sizes += [count, size]
        source += [0, step]
        target += [size * result_step, result_step]
    op.copy(result.restrided(sizes, target), x.restrided(sizes, source))
    return result


@lowers("flip", "prims::rev")
def flip(op: Op, x: View, dims: Sequence[int]) -> View:
    loop = op.loop()
    mirrored = {dim % x.rank: x.sizes[dim] - 1 - loop.index[dim] for dim in dims if x.rank}
    return loop.write(loop.load(x, loop.at(mirrored)))


@lowers("roll")
def roll(op: Op, x: View, shifts: Sequence[Index], dims: Sequence[int] = ()) -> View:
    loop = op.loop()
    sizes = x.sizes if dims else (x.numel,)
    at = list(loop.index) if dims else [ravel(loop.index, x.sizes)]
    for shift, dim in zip(shifts, dims or [0], strict=True):
        at[dim] = (at[dim] - shift) % maximum(sizes[dim], 1)
    return loop.write(loop.load(x, at if dims else unravel(at[0], x.sizes)))


@lowers("tril")
def tril(op: Op, x: View, diagonal: Index = 0) -> View:
    loop = op.loop()
    *_, row, column = loop.index
    return loop.write(where(loop.less(_near(diagonal) + row, column), 0, loop.read(x)))


@lowers("triu")
def triu(op: Op, x: View, diagonal: Index = 0) -> View:
    loop = op.loop()
    *_, row, column = loop.index
    return loop.write(where(loop.less(column, _near(diagonal) + row), 0, loop.read(x)))


def _near(diagonal: Index) -> Index:
    """Clamps an offset, so that it is safe to add to, and still outside any matrix if it was."""
    return max(-(2**61), min(diagonal, 2**61)) if isinstance(diagonal, int) else diagonal


@lowers("view_copy.default", "_reshape_copy")
def reshaped_copy(op: Op, x: View, shape: Sequence[Index]) -> View:
    result = op.output()
    op.copy(result.restrided(x.sizes, row_major(x.sizes)), x)
    return result


@lowers(
    *("alias_copy", "detach_copy", "squeeze_copy", "unsqueeze_copy", "expand_copy"),
    *("permute_copy", "t_copy", "transpose_copy", "diagonal_copy", "unfold_copy"),
    *("slice_copy", "select_copy", "narrow_copy", "_reshape_alias_copy"),
    *("split_copy", "split_with_sizes_copy", "unbind_copy"),
)
def view_copy(op: Op, x: View, *args: Argument, **kwargs: Argument) -> View | tuple[View, ...]:
    """Copies what the view of the same name, taken of the example, covers."""
    if op.node.meta.get("unbacked_bindings"):
        raise Decline
    packet, overload = op.target.__name__.split(".")
    view = getattr(getattr(torch.ops.aten, packet.removesuffix("_copy")), overload)
    examples: Any = map_arg((op.node.args, op.node.kwargs), lambda source: source.meta["val"])
    given, named = examples
    windows = view(*given, **named)
    sizes = op.draft.sizes

    def copy(window: torch.Tensor, position: int | None = None) -> View:
        shift = sizes.difference(window.storage_offset(), given[0].storage_offset())
        source = x.restrided(sizes.indices(window.shape), sizes.indices(window.stride()), shift)
        return op.copy(op.output(position), source)

    if isinstance(windows, torch.Tensor):
        return copy(windows)
    return tuple([copy(window, position) for position, window in enumerate(windows)])


@lowers("as_strided_copy")
def as_strided_copy(
    op: Op,
    x: View,
    size: Sequence[Index],
    stride: Sequence[Index],
    storage_offset: Index | None = None,
) -> Argument:
    if storage_offset is not None and op.draft.buffers[x.buffer].source != "temporary":
        # The offset counts from the start of a storage, and where `x` lies in its own can change.
        return op.call("glue", op.target, x, size, stride, storage_offset)
    return view_copy(op, x)
