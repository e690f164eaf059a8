"""What a backend remembers between calls, until `firesteel.reset()`."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from .counters import Recorder


@dataclass(frozen=True, slots=True)
class Session:
    recorder: Recorder = field(default_factory=Recorder)
    # Compiled blocks by key. DDP and graph breaks split a model over several backend calls.
    blocks: dict[Hashable, Any] = field(default_factory=dict)
    # Compiled kernels by content, so that equal kernels compile once.
    kernels: dict[Hashable, Any] = field(default_factory=dict)

    def clear(self) -> None:
        self.recorder.clear()
        self.blocks.clear()
        self.kernels.clear()
