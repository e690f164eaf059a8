"""What programs call to make, check and mend tensors."""

import mmap
from collections.abc import Callable

import torch

from .._compat.native import TENSOR_QUERIES, address_of, direct_data_pointers, madvise
from .._compat.runtime import assert_layout, empty_strided_cpu, is_unallocated_zeros
from .._compat.tensors.examples import storage_of
from .._core.launch import MemoryCheck

Ints = tuple[int, ...]

HUGE_PAGE = 2 << 20


def empty_huge(sizes: Ints, strides: Ints, dtype: torch.dtype) -> torch.Tensor:
    """Allocates a large CPU tensor, whose fresh memory takes one page fault in place of 512."""
    tensor: torch.Tensor = empty_strided_cpu(sizes, strides, dtype)
    advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def advise(tensor: torch.Tensor, advice: int) -> None:
    """Advises Linux on the huge pages that lie wholly inside a dense tensor, and so on no other."""
    start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    end = (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE * HUGE_PAGE
    if start < end:
        madvise(start, end - start, advice)


def empty_bytes(count: int) -> torch.Tensor:
    """Allocates an arena."""
    empty = empty_huge if count >= 2 * HUGE_PAGE else empty_strided_cpu
    return empty((count,), (1,), torch.uint8)


def conform(
    tensor: torch.Tensor, sizes: Ints, strides: Ints, dtype: torch.dtype, source: str
) -> torch.Tensor:
    """Gives a tensor the strides that kernels were compiled for, by a copy only if it must."""
    if tensor.dtype is dtype and not tensor.is_neg() and not is_unallocated_zeros(tensor):
        try:
            assert_layout(tensor, sizes, strides)
            return tensor
        except AssertionError:
            pass
    if tensor.dtype is not dtype or tensor.shape != sizes:
        raise RuntimeError(
            f"firesteel got {tensor.dtype}{list(tensor.shape)} from {source}, "
            f"but tracing had promised {dtype}{list(sizes)}."
        )
    copy = tensor.new_empty_strided(sizes, strides)
    # `copy_` refuses a broadcast target, so write each of its elements once.
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Gives the same elements these strides. Those of dimensions of size 1 do not matter."""
    shape = tensor.shape
    if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, tensor.stride(), strides)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(shape)


def span_of(tensor: torch.Tensor) -> int:
    """Counts the elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))


def _examine(*tensors: torch.Tensor) -> None:
    for x in tensors:
        if storage_of(x) is None or is_unallocated_zeros(x) or not x.numel():
            continue
        needed, held = (x.storage_offset() + span_of(x)) * x.itemsize, x.untyped_storage().nbytes()
        if held < needed:
            raise RuntimeError(
                f"A {x.dtype}{list(x.shape)} tensor needs a storage of {needed} bytes, "
                f"but has one of size {held}. Its data is not allocated, or has been freed."
            )


def _memory_check() -> Callable[..., None]:
    functions, direct = [*filter(None, map(address_of, TENSOR_QUERIES))], direct_data_pointers()
    if direct is None or len(functions) < len(TENSOR_QUERIES):
        return _examine
    return MemoryCheck(functions, *direct[1:], _examine)


# Raises if one of the tensors reaches beyond its storage.
require_memory = _memory_check()
