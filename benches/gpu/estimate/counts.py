"""What a compiled model launches, and the conditions that it is held to."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from firesteel.targets.triton.device import H100

from .machine_code import Code

# An H100 SXM is rated at 33.5e12 instructions a second over all its lanes, and 3.35e12 bytes.
INSTRUCTIONS_PER_BYTE = 10
_LARGE = 1_000_000  # Elements. The time of a smaller kernel is mostly that of its launch.
_NEAR_THE_LEAST = 1.1


class Launch(NamedTuple):
    """A generated kernel, or one call of a library's or of ATen's."""

    name: str
    kind: Literal["kernel", "library", "fallback"]
    # Bytes, by buffer. An element counts once, as if it then stayed in the cache.
    reads: Mapping[str, int]
    writes: Mapping[str, int]
    elements: int = 0
    programs: int = 0
    threads: int = 0  # Of a program.
    code: Code | None = None

    @property
    def bytes(self) -> int:
        return sum(self.reads.values()) + sum(self.writes.values())

    @property
    def instructions(self) -> int:
        return self.code.instructions * self.threads * self.programs if self.code else 0

    @property
    def issue_share(self) -> float:
        """Its instructions, over those that an H100 can issue while its bytes arrive."""
        return self.instructions / max(INSTRUCTIONS_PER_BYTE * self.bytes, 1)

    @property
    def is_large(self) -> bool:
        return self.kind == "kernel" and self.elements > _LARGE

    @property
    def is_short_of_issue(self) -> bool:
        return self.is_large and self.issue_share > 1

    @property
    def leaves_most_idle(self) -> bool:
        return self.is_large and 2 * self.programs < H100.multiprocessors


class Estimate(NamedTuple):
    launches: list[Launch]
    least_bytes: int

    @property
    def bytes(self) -> int:
        """What is moved outside library calls."""
        return sum(launch.bytes for launch in self.launches if launch.kind != "library")


def least_bytes(launches: list[Launch], outputs: set[str]) -> int:
    """Counts what one graph's kernels cannot avoid, however they are fused.

    They read what inputs and library calls give, and write what outputs and those calls take.
    """
    own: set[str] = set()
    taken: dict[str, int] = {}
    given: dict[str, int] = {}
    wanted = outputs.union(*[x.reads for x in launches if x.kind == "library"])
    for launch in launches:
        if launch.kind != "library":
            taken |= {x: max(n, taken.get(x, 0)) for x, n in launch.reads.items() if x not in own}
            given |= {x: max(n, given.get(x, 0)) for x, n in launch.writes.items() if x in wanted}
            own.update(launch.writes)
    return sum(taken.values()) + sum(given.values())


def shortfalls(ours: Estimate, theirs: Estimate | None) -> Iterator[str]:
    """Says which conditions do not hold."""
    if theirs is not None:
        if len(ours.launches) > len(theirs.launches):
            yield "more launches"
        if ours.bytes > max(theirs.bytes, _NEAR_THE_LEAST * least_of(ours, theirs)):
            yield "more bytes"
    if any(launch.is_short_of_issue for launch in ours.launches):
        yield "too many instructions"
    if any(launch.leaves_most_idle for launch in ours.launches):
        yield "too few programs"


def least_of(*estimates: Estimate | None) -> int:
    """Compilers cut a model into graphs differently, and what crosses a cut counts as needed."""
    return min(estimate.least_bytes for estimate in estimates if estimate is not None)
