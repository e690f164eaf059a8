"""torch's cheapest ways to allocate on a GPU, and to its current stream."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_guards: Any = torch._C._dynamo.guards


def stream_getter() -> Callable[[int], int]:
    """Get the function from a device's index to its stream. A build without CUDA has none."""
    return torch._C._cuda_getCurrentRawStream


def real_tensors() -> AbstractContextManager[object]:
    """Leave the fake mode that AOTAutograd calls compilers in, where new tensors have no memory."""
    return _disable_current_modes()


def matmul_may_use_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def empty_strided_cuda(
    sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int
) -> torch.Tensor:
    # The way that skips the dispatcher allocates on the current device.
    if torch._C._cuda_getDevice() == index:
        return _guards._empty_strided_cuda(sizes, strides, dtype)
    return torch.empty_strided(sizes, strides, dtype=dtype, device=torch.device("cuda", index))
