"""What launchers call to make and mend tensors."""

import math
from collections.abc import Sequence
from types import MappingProxyType

import torch

from .._compat.runtime import empty_strided_cpu, reinterpret


def conform(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor with the strides that kernels were compiled for; a copy only if it must be."""
    layout = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if tensor.numel() == 0 or all(size == 1 or got == want for size, got, want in layout):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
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
        "reinterpret": reinterpret,
    }
)
