"""What torch has counted and timed while compiling, for any backend."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo.utils import compilation_time_metrics, counters

_BACKEND_PHASES = ("OutputGraph.call_user_compiler", "backward._backward_impl")


@contextmanager
def backend_clock() -> Iterator[list[float]]:
    """Gather the seconds of each call to a backend, and of each backward compiled lazily."""
    seconds: list[float] = []
    earlier = {phase: len(compilation_time_metrics.get(phase, ())) for phase in _BACKEND_PHASES}
    yield seconds
    for phase, count in earlier.items():
        seconds += compilation_time_metrics.get(phase, [])[count:]


def captured_graphs() -> int:
    return counters["stats"]["unique_graphs"]


def inductor_cache_misses() -> int:
    return counters["inductor"]["fxgraph_cache_miss"]


def freeze_in_inductor() -> None:
    """Turn Inductor's freezing on for good. Dynamo reads it too, before it would see `options`."""
    torch._inductor.config.freezing = True
