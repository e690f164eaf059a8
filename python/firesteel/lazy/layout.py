"""All that is known of a tensor without its values."""

import math
import weakref
from collections.abc import Sequence

import torch

from .._compat.tensors.dispatch import set_conj, set_neg


class LazyLayout:
    """A tensor's sizes, strides, offset, dtype and device.

    Equal layouts are one object, so they compare and hash by identity.
    """

    __slots__ = (
        *("__weakref__", "device", "dtype", "end", "is_conj", "is_dense", "is_neg", "offset"),
        *("may_hold_sizes", "overlaps", "shape", "strides", "text", "wrapper_arguments"),
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        dtype: torch.dtype,
        device: torch.device,
        is_conj: bool,
        is_neg: bool,
    ) -> None:
        self.shape, self.strides, self.offset = shape, strides, offset
        self.dtype, self.device, self.is_conj, self.is_neg = dtype, device, is_conj, is_neg
        steps = sorted((stride, size) for size, stride in zip(shape, strides) if size > 1)
        is_empty = 0 in shape
        # One past the last element of its storage that it reaches.
        self.end = 0 if is_empty else offset + 1 + sum(step * (size - 1) for step, size in steps)
        reach, overlaps = 0, False
        for stride, size in steps:
            overlaps |= stride <= reach
            reach += stride * (size - 1)
        # False only if no two elements share memory.
        self.overlaps = overlaps and not is_empty
        # Whether it covers a storage of its own size, from the start.
        self.is_dense = not offset and not self.overlaps and self.end == math.prod(shape)
        self.may_hold_sizes = dtype is torch.int64 and len(shape) == 1 and device.type == "cpu"
        self.wrapper_arguments = shape, strides, offset, None, dtype, torch.strided, device
        notes = f"+{offset}" * bool(offset) + " conj" * is_conj + " neg" * is_neg
        name = str(dtype).removeprefix("torch.")
        self.text = f"{name}{list(shape)}{list(strides)}{notes}@{device}"

    def __repr__(self) -> str:
        return self.text

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> "LazyLayout":
        return _interned(
            tuple(shape), tuple(strides), offset, self.dtype, self.device, False, False
        )

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        return self.with_bits(tensor)

    def zeros(self, device: torch.device | str | None = None) -> torch.Tensor:
        memory = torch.zeros(self.end, dtype=self.dtype, device=device or self.device)
        return self.over(memory.untyped_storage())

    def with_bits(self, tensor: torch.Tensor) -> torch.Tensor:
        set_conj(tensor, self.is_conj)
        set_neg(tensor, self.is_neg)
        return tensor


_Facts = tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype, torch.device, bool, bool]
_LAYOUTS: weakref.WeakValueDictionary[_Facts, LazyLayout] = weakref.WeakValueDictionary()


def _interned(*facts: *_Facts) -> LazyLayout:
    return _LAYOUTS.get(facts) or _LAYOUTS.setdefault(facts, LazyLayout(*facts))


def layout_of(tensor: torch.Tensor) -> LazyLayout:
    geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return _interned(*geometry, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())


def scalar_layout(dtype: torch.dtype, device: torch.device) -> LazyLayout:
    return _interned((), (), 0, dtype, device, False, False)
