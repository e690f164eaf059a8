"""Measurements taken inside the process that compiles, the same way for every contender."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from .._compat.dynamo import measuring
from .records import Counts, Verdict

# How far a tensor may be from eager's, relative to its norm. A gradient gets more room: where an
# activation is within rounding of zero, a ReLU's gradient flips.
OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 2e-2


def compiler_counts() -> Counts:
    counts = Counts(
        graphs=measuring.captured_graphs(), cache_misses=measuring.inductor_cache_misses()
    )
    if backend := sys.modules.get("firesteel.backend"):
        stats = backend.stats()
        # Dynamo does not count a frame that came from the disk.
        counts["graphs"] = max(counts["graphs"], stats.graphs)
        counts["cache_misses"], counts["seconds"] = stats.cache_misses, stats.seconds
        counts["blocks"], counts["unique_blocks"] = stats.blocks, stats.unique_blocks
        counts["frames_traced"] = stats.frames_traced
        counts["fallback_ops"] = stats.fallback_ops
    return counts


Results = tuple[Sequence[torch.Tensor], Sequence[torch.Tensor | None]]


def compare(ours: Results, eager: Results) -> Verdict:
    """Judge outputs and gradients against eager's."""
    differences, right = [torch.zeros((), dtype=torch.float64)], True
    for got, want, tolerance in zip(ours, eager, (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE)):
        if [*map(_kind, got)] != [*map(_kind, want)]:
            return {"difference": float("inf"), "right": False}
        pairs = [
            (_real(a), _real(b))
            for a, b in zip(got, want)
            if a is not None and b is not None and b.numel()
        ]
        norms = [b.double().nan_to_num(0, 0, 0).norm().item() for _, b in pairs]
        # Some gradients are zero but for rounding, such as that of attention's key bias.
        floor = 1e-4 * max(norms, default=0.0)
        for (a, b), norm in zip(pairs, norms):
            same = (a == b) | (a.isnan() & b.isnan())
            error = (a.double() - b.double()).masked_fill(same, 0)
            differences.append(error.abs().max().cpu())
            allowed = max(tolerance, 4 * torch.finfo(b.dtype).eps) if b.is_floating_point() else 0
            right &= error.norm().item() <= allowed * max(norm, floor)
    return {"difference": torch.stack(differences).max().item(), "right": right}


def _real(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def _kind(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def peak_bytes(step: Callable[[], object], device: str = "cpu") -> int:
    """Measure the most that torch's allocator holds during a step, above what it held before."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step()
    assert profile.profiler and profile.profiler.kineto_results
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
