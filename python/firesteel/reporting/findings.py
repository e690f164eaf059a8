"""What a report says, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(slots=True)
class Cost:
    flops: int = 0
    bytes: float = 0
    seconds: float = 0

    def add(self, other: "Cost") -> None:
        self.flops += other.flops
        self.bytes += other.bytes
        self.seconds += other.seconds


@dataclass(slots=True)
class ModuleCost:
    """With those of the modules inside it."""

    forward: Cost = field(default_factory=Cost)
    backward: Cost = field(default_factory=Cost)

    def add(self, other: "ModuleCost") -> None:
        self.forward.add(other.forward)
        self.backward.add(other.backward)

    @property
    def seconds(self) -> float:
        return self.forward.seconds + self.backward.seconds


class BlockFinding(NamedTuple):
    number: int
    operations: int
    modules: list[str]  # One for each use.
    # A block that is much like it and used at least as often, and what keeps the two apart.
    like: int | None
    difference: str | None


class GraphBreak(NamedTuple):
    reason: str
    line: str


class Line(NamedTuple):
    file: str
    number: int
    source: str


@dataclass(slots=True)
class Work:
    """A kernel or an op, summed over its launches."""

    name: str
    is_backward: bool
    ops: list[str]
    code: str
    # Both are sets that keep their order.
    lines: dict[Line, None] = field(default_factory=dict)
    modules: dict[str, None] = field(default_factory=dict)
    launches: int = 0
    cost: Cost = field(default_factory=Cost)


class Collective(NamedTuple):
    op: str
    bytes: int  # Of this rank's input.
    module: str
    is_backward: bool
    seconds: float
    # False if DTensor added it to make placements fit.
    is_asked_for: bool


class Sharding(NamedTuple):
    parameters: list[str]
    shape: tuple[int, ...]
    placements: str
    # By rank: the shape of its shard, and where that starts.
    shards: dict[int, tuple[tuple[int, ...], tuple[int, ...]]]


class Saved(NamedTuple):
    """A piece of memory that forward allocates and keeps for backward."""

    module: str  # Of the op that fills it.
    op: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class Recomputed(NamedTuple):
    """An op of forward that runs in backward."""

    module: str
    op: str
    flops: int


class Moment(NamedTuple):
    bytes: int
    module: str
    is_backward: bool


@dataclass(repr=False, slots=True)
class Findings:
    name: str
    graphs: int
    compile_seconds: dict[str, float]
    blocks: list[BlockFinding]
    graph_breaks: list[GraphBreak]
    # By path, in the order of first use. The whole call is "".
    modules: dict[str, ModuleCost] = field(default_factory=lambda: {"": ModuleCost()})
    # Slowest first.
    kernels: list[Work] = field(default_factory=list)
    library_ops: list[Work] = field(default_factory=list)
    fallback_ops: list[Work] = field(default_factory=list)
    # On a GPU: why a block cannot run as a CUDA graph, and the modules that this affects.
    uncaptured: dict[str, list[str]] = field(default_factory=dict)
    collectives: list[Collective] = field(default_factory=list)
    shardings: list[Sharding] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    recomputed: list[Recomputed] = field(default_factory=list)
    # At each launch.
    memory: list[Moment] = field(default_factory=list)

    @property
    def flops(self) -> int:
        """Add up the FLOPs of forward and backward."""
        return self.modules[""].forward.flops + self.modules[""].backward.flops

    @property
    def saved_bytes(self) -> int:
        """Add up what the call keeps for backward, which is what `memory_budget` bounds."""
        return sum(saved.bytes for saved in self.saved)

    @property
    def peak(self) -> Moment:
        return max(self.memory, key=lambda moment: moment.bytes, default=Moment(0, "", False))
