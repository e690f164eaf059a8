"""What the front end has counted, and what it keeps for each thread."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._compat.tensors.dispatch import compile_lock

if TYPE_CHECKING:
    from .trace import Tape

# Held while a trace grows or runs. A thread that reads another's tensor runs that thread's trace.
# It is Dynamo's, because compiling patches torch, and two locks could be taken in either order.
lock = compile_lock


@dataclass(slots=True)
class Metrics:
    # Calls, by op.
    recorded: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    # Why each op last ran eagerly.
    fallback_reasons: dict[str, str] = field(default_factory=dict)
    # Each trace that is run is either a compile or a cache hit.
    executions: int = 0
    compiles: int = 0
    cache_hits: int = 0


counts = Metrics()


class _Thread(threading.local):
    trace: "Tape | None" = None
    # The names of the ops that must run eagerly. An empty set stands for all of them.
    forced: frozenset[str] | None = None
    # Whether a hand-written function is making the calls, so that they are not counted.
    is_nested = False


thread = _Thread()
