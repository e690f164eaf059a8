"""What the compiler has done, as `firesteel.stats()` reports it."""

import copy
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(slots=True)
class Stats:
    """Counts since `firesteel.reset()`."""

    frames_traced: int = 0
    frames_loaded: int = 0
    graphs: int = 0
    blocks: int = 0
    unique_blocks: int = 0
    kernels: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    fallback_ops: dict[str, int] = field(default_factory=dict)
    library_ops: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Counters:
    """Gathers `Stats` from any number of threads."""

    def __init__(self) -> None:
        self._stats = Stats()
        self._lock = threading.Lock()
        self._thread = threading.local()

    def snapshot(self) -> Stats:
        with self._lock:
            return copy.deepcopy(self._stats)

    def clear(self) -> None:
        with self._lock:
            self._stats = Stats()

    def add(self, **amounts: int | Mapping[str, float]) -> None:
        """Add to the named fields of `Stats`."""
        with self._lock:
            for name, amount in amounts.items():
                total = getattr(self._stats, name)
                if isinstance(amount, Mapping):
                    merged = Counter(total)
                    merged.update(amount)
                    setattr(self._stats, name, dict(merged))
                else:
                    setattr(self._stats, name, total + amount)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a phase, less the phases inside it, so that all of them add up to the whole."""
        outer_nested = getattr(self._thread, "nested", 0.0)
        self._thread.nested = 0.0
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.add(seconds={name: elapsed - self._thread.nested})
            self._thread.nested = outer_nested + elapsed
