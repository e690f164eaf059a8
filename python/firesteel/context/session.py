"""What a backend remembers between calls, until `firesteel.reset()`."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from .counters import Counters


class Observer(Protocol):
    """Is shown each graph that a session compiles, and runs each of its programs."""

    def compiled(self, program: Any, gm: Any, plan: Any, kernel_texts: dict[str, str]) -> None: ...

    def cut(self, instances: list[Any]) -> None: ...

    def watcher(self, place: Any) -> Any: ...


@dataclass(frozen=True, slots=True)
class Session:
    recorder: Counters = field(default_factory=Counters)
    # Compiled blocks by key. DDP and graph breaks split a model over several backend calls.
    blocks: dict[Hashable, Any] = field(default_factory=dict)
    # Compiled kernels by content, so that equal kernels compile once.
    kernels: dict[Hashable, Any] = field(default_factory=dict)
    observer: Observer | None = None

    def clear(self) -> None:
        self.recorder.clear()
        self.blocks.clear()
        self.kernels.clear()
