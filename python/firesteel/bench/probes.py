"""Measurements taken inside the process that compiles, the same way for every contender."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import compilation_time_metrics, counters

# How far a tensor may be from eager's, relative to its norm. A gradient gets more room: where an
# activation is within rounding of zero, a ReLU's gradient flips.
OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 2e-2


@contextmanager
def backend_clock() -> Iterator[list[float]]:
    """Gathers the seconds of each call to a backend, and of each backward compiled lazily."""
    seconds: list[float] = []
    call_backend = OutputGraph.call_user_compiler

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        # A backend may run Dynamo itself, and that is counted once.
        with patch.object(OutputGraph, "call_user_compiler", call_backend):
            try:
                return call_backend(*args, **kwargs)
            finally:
                seconds.append(time.perf_counter() - start)

    lazy_backwards = compilation_time_metrics.setdefault("backward._backward_impl", [])
    earlier = len(lazy_backwards)
    with patch.object(OutputGraph, "call_user_compiler", timed):
        yield seconds
    seconds.extend(lazy_backwards[earlier:])


def compiler_counts() -> dict[str, Any]:
    counts = {
        "graphs": counters["stats"]["unique_graphs"],
        "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
    }
    if backend := sys.modules.get("firesteel.backend"):
        stats = backend.stats()
        for name in ("cache_misses", "blocks", "unique_blocks", "fallback_ops", "seconds"):
            counts[name] = getattr(stats, name)
    return counts


Results = tuple[Sequence[torch.Tensor], Sequence[torch.Tensor | None]]


def compare(ours: Results, eager: Results) -> dict[str, Any]:
    """Each side is its outputs and its gradients."""
    differences, right = [torch.zeros((), dtype=torch.float64)], True
    for got, want, tolerance in zip(ours, eager, (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE)):
        if [*map(_kind, got)] != [*map(_kind, want)]:
            return {"difference": float("inf"), "right": False}
        pairs = [(a.detach(), b.detach()) for a, b in zip(got, want) if b is not None and b.numel()]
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


def _kind(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that torch's allocator holds during a step, above what it held before."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
