"""What a front end hands to `pipeline.compile_graph` beside the ATen graph."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from .counters import Counters
from .options import Options
from .session import Observer

# In a node's `meta["custom"]`: the number of the operation of its block that caused it.
SITE = "firesteel_site"
# There too: it copies an image that crossed a cut channels-last, which nothing else can change.
FROM_A_CUT = "firesteel_from_a_cut"


@dataclass(frozen=True, slots=True)
class Job:
    options: Options = field(default_factory=Options)
    role: Literal["inference", "forward", "backward"] = "inference"
    # Positions of the inputs that nobody reads after the call, so it may overwrite them.
    donated: frozenset[int] = frozenset()
    recorder: Counters = field(default_factory=Counters)
    # Kernels compiled so far. Jobs that share the table compile equal kernels once.
    kernels: dict[Hashable, Any] = field(default_factory=dict)
    observer: Observer | None = None
    # Positions of the inputs to treat as constants. The program may then have a prologue.
    weights: frozenset[int] = frozenset()
    # Whether the program may be returned while another thread builds its kernels.
    builds_aside: bool = False
