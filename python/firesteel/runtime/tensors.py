"""What launchers call to make and mend tensors."""

import math
from types import MappingProxyType

import torch

from .._compat.cuda import empty_strided_cuda
from .._compat.native import advise_huge_pages
from .._compat.runtime import assert_layout, empty_strided_cpu, is_unallocated_zeros, reinterpret

Ints = tuple[int, ...]

HUGE_PAGE = 2 << 20


def empty_huge(sizes: Ints, strides: Ints, dtype: torch.dtype) -> torch.Tensor:
    """A large CPU tensor. If its memory is fresh, it takes one page fault in place of each 512."""
    tensor: torch.Tensor = empty_strided_cpu(sizes, strides, dtype)
    # Only the pages that lie wholly inside it, so that the process holds no more than before.
    start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    end = (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE * HUGE_PAGE
    if start < end:
        advise_huge_pages(start, end - start)
    return tensor


def conform(
    tensor: torch.Tensor, sizes: Ints, strides: Ints, dtype: torch.dtype, source: str
) -> torch.Tensor:
    """The tensor with the strides that kernels were compiled for; a copy only if it must be."""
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


LAUNCHER_NAMES = MappingProxyType(
    {
        "math": math,
        "torch": torch,
        "conform": conform,
        "empty_cpu": empty_strided_cpu,
        "empty_huge": empty_huge,
        "empty_cuda": empty_strided_cuda,
        "reinterpret": reinterpret,
    }
)
