"""torch's cheapest way to its current CUDA stream."""

from collections.abc import Callable

import torch


def stream_getter() -> Callable[[int], int]:
    """From a device's index to the driver's handle. A build without CUDA has no such function."""
    return torch._C._cuda_getCurrentRawStream
