"""The blocks of a graph that are traced, and wait for their kernels."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self, TypeVar

from .. import cache

T = TypeVar("T")


class Backlog:
    """Holds one turn at the disk cache for all of them. Two locks at once could deadlock."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []
        self._turn: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_turn()

    def take_turn(self, key: bytes) -> None:
        """Wait for a process that is compiling this, unless others are waiting for this one."""
        if self._turn is None:
            self._turn = ExitStack()
            self._turn.enter_context(cache.open_store().turn(key))

    def add(self, finish: Callable[[], T]) -> Callable[[], T]:
        """Put off the rest of a block's compile until it is asked for, or all are."""
        once = functools.cache(finish)
        self._waiting.append(once)
        return once

    def finish(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()
        self._end_turn()

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            turn.close()
