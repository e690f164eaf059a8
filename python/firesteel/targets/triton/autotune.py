"""Times a kernel's rival launch shapes while compiling, so that the winner is what is cached."""

import statistics
from collections.abc import Callable, Sequence

import torch

from ..._compat.gpu.cuda import real_tensors
from ..._core.index import bounds, substitute
from ...ir.kernel import signature
from ...ir.target import KernelRequest
from ...runtime.gpu import CudaKernel

_REPEATS = 15
# A rival replaces the heuristic's choice only by more than the noise.
_MARGIN = 0.98


def suits(request: KernelRequest, deterministic: bool) -> bool:
    """Whether a kernel can be timed.

    Made-up data could fail a check, and says nothing of a gather's speed.
    """
    kernel = request.kernel
    if kernel.device.type != "cuda" or 0 in request.hints.values():
        return False
    if deterministic and kernel.inner:
        return False  # The shape decides the order of a sum.
    return not any(instr.op in ("check", "bind") for instr in kernel.body)


def fastest(request: KernelRequest, rivals: Sequence[CudaKernel]) -> CudaKernel:
    """Times the rivals and picks one. The first is the heuristic's."""
    device = request.kernel.device
    try:
        with real_tensors():
            args = made_up_arguments(request)
            times = [time_launch(rival.load(), args, device) for rival in rivals]
    except torch.OutOfMemoryError:
        return rivals[0]
    times[0] *= _MARGIN
    return rivals[times.index(min(times))]


def made_up_arguments(request: KernelRequest) -> list[torch.Tensor | float]:
    """Ones, as far as the indices reach in both directions."""
    buffers, sizes, scalars = signature(request.kernel)
    known = {size: request.hints[size.name] for size in sizes}
    reach = dict.fromkeys(buffers, (0, 0))
    for instr in request.kernel.accesses():
        low, high = bounds(substitute(instr.attr.index, known))
        lowest, highest = reach[instr.attr.buffer]
        reach[instr.attr.buffer] = min(lowest, low or 0), max(highest, high or 0)
    tensors = []
    for name, (lowest, highest) in reach.items():
        before = -(lowest // 16) * 16  # Keeps the data pointer aligned.
        ones = torch.ones(before + highest + 1, dtype=buffers[name], device=request.kernel.device)
        tensors.append(ones[before:])
    return [*tensors, *known.values(), *[1.0] * len(scalars)]


def time_launch(launch: Callable[..., None], args: Sequence[object], device: torch.device) -> float:
    with torch.cuda.device(device):
        # Filling this empties the cache, and keeps the GPU busy while the launch is queued.
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        filler = torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device)
        launch(*args)
        spans = []
        for _ in range(_REPEATS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            filler.zero_()
            start.record()
            launch(*args)
            end.record()
            spans.append((start, end))
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans)
