"""Timing that is fair on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping


def seconds_per_call(step: Callable[[], object], at_least: float) -> float:
    """Take the mean over as many calls as fill `at_least` seconds."""
    calls, start = 0, time.perf_counter()
    while True:
        step()
        calls += 1
        if (elapsed := time.perf_counter() - start) >= at_least:
            return elapsed / calls


def interleave(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Read each timer in each round. They take turns to go first, after one warm-up round."""
    names = list(timers)
    readings: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            readings[name].append(timers[name]())
    return {name: values[1:] for name, values in readings.items()}


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if (value := seconds * scale) >= 1 or unit == "µs":
            break
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
