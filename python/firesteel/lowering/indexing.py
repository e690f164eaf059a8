"""Turning the user's tensors of indices into coordinates that are safe to use."""

from collections.abc import Sequence

import torch

from .._core.index import proves_le
from ..ir.kernel import Failure, Index
from ..ir.math import maximum, minimum, where
from ..ir.plan import View
from ..ir.value import Value
from .draft import Decline
from .loop import Coordinates, Loop
from .op import Op
from .shapes import require_broadcast

# ATen's ops differ in which of the two they raise.
OUT_OF_RANGE = Failure("IndexError", "index out of range")
OUT_OF_BOUNDS = Failure("RuntimeError", "index out of bounds")


def coordinate(
    loop: Loop, index: View, at: Coordinates, extent: Index, failure: Failure, wraps: bool = False
) -> Index:
    """Returns the element of `index` at `at`, checked against `extent`."""
    if 0 in loop.sizes:
        return 0
    return loop.checked(_element(loop, index, at), extent, failure, wraps)


def _element(loop: Loop, index: View, at: Coordinates) -> Value:
    if index.dtype not in (torch.int32, torch.int64):
        raise Decline
    # A 0-d index may be on the CPU.
    return (loop.load(index, at) if index.rank else loop.read(index)).to(torch.int64)


class Subscript:
    """The place `x[indices]`, where each index is a tensor of integers, or None for a whole dim."""

    def __init__(self, op: Op, x: View, indices: Sequence[View | None]) -> None:
        self._x = x
        self._given = {dim: index for dim, index in enumerate(indices) if index is not None}
        masks = any(index.dtype in (torch.bool, torch.uint8) for index in self._given.values())
        if masks or not self._given or len(indices) > x.rank:
            raise Decline
        shared = _broadcast(op, list(self._given.values()))
        dims = list(self._given)
        # The dims that the indices span stand in their place, or in front if they lie apart.
        first = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
        whole = [size for dim, size in enumerate(x.sizes) if dim not in self._given]
        self.sizes = (*whole[:first], *shared, *whole[first:])
        self.indexed_dims = range(first, first + len(shared))

    def coordinates(self, loop: Loop, clamps: bool = False) -> list[Index]:
        """Returns the element of `x` at this point of a loop over `sizes`."""
        start, stop = self.indexed_dims.start, self.indexed_dims.stop
        whole = iter(loop.index[:start] + loop.index[stop:])
        found = []
        for dim, extent in enumerate(self._x.sizes):
            if (index := self._given.get(dim)) is None:
                found.append(next(whole))
                continue
            trailing = loop.index[stop - index.rank : stop]
            at = [0 if size == 1 else point for size, point in zip(index.sizes, trailing)]
            if clamps:
                found.append(_clamped(loop, _element(loop, index, at), extent))
            else:
                found.append(coordinate(loop, index, at, extent, OUT_OF_RANGE, wraps=True))
        return found


def _clamped(loop: Loop, value: Value, extent: Index) -> Index:
    if not proves_le(1, extent):
        raise Decline
    wrapped = where(value < 0, value + extent, value)
    return loop.bind(minimum(maximum(wrapped, 0), extent - 1), extent)


def _broadcast(op: Op, tensors: list[View]) -> list[Index]:
    sizes: list[Index] = [1] * max(tensor.rank for tensor in tensors)
    for tensor in tensors:
        for dim in range(-tensor.rank, 0):
            sizes[dim] = tensor.sizes[dim] if sizes[dim] == 1 else sizes[dim]
    for tensor in tensors:
        require_broadcast(op, tensor.sizes, sizes, "IndexError")
    return sizes
