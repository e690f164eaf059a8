"""What is measured of one contender, as it is written to JSON."""

import statistics
from collections.abc import Sequence
from typing import NotRequired, TypedDict


class Verdict(TypedDict):
    """How results compare with eager's. The difference is None if they cannot be compared."""

    difference: float | None
    right: bool


class Counts(TypedDict):
    """What was compiled. All but the first two are firesteel's alone."""

    graphs: int
    cache_misses: int
    blocks: NotRequired[int]
    unique_blocks: NotRequired[int]
    frames_traced: NotRequired[int]
    fallback_ops: NotRequired[dict[str, int]]
    seconds: NotRequired[dict[str, float]]


class FirstCall(Verdict):
    """The seconds of a process's first call, and those of them that the backend took."""

    first_call: float
    backend: float
    counts: Counts


class Run(Verdict):
    """The later calls: the memory that one needs, and the seconds of one in each round."""

    peak_bytes: int
    seconds: list[float]


def spread(seconds: Sequence[float]) -> float:
    """Compute half the distance between the quartiles, as a share of the median."""
    if len(seconds) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(seconds, method="inclusive")
    return (high - low) / 2 / middle
