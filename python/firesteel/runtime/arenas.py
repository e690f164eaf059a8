"""Keeps a frozen model's large arena from one call to the next.

glibc maps each such allocation anew, and Linux then zeroes its pages, which can take a sixth of a
call. Between calls the pages are marked as free, so Linux takes them back if it runs short.
"""

import weakref

import torch

from .tensors import advise, empty_bytes

# Below this, glibc itself keeps what is freed.
KEPT_FROM_BYTES = 32 << 20
_MADV_FREE = 8  # Some builds of Python lack the name.


class KeptArenas:
    """Holds as many as calls have run at once."""

    def __init__(self) -> None:
        self._idle: list[torch.Tensor] = []

    def lend(self, count: int) -> torch.Tensor:
        if count < KEPT_FROM_BYTES:
            return empty_bytes(count)
        memory = self._take()
        if memory is None or len(memory) < count:
            del memory
            memory = empty_bytes(count)
        lent = memory.detach()
        weakref.finalize(lent, self._take_back, memory).atexit = False
        return lent

    def _take(self) -> torch.Tensor | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _take_back(self, memory: torch.Tensor) -> None:
        advise(memory, _MADV_FREE)
        self._idle.append(memory)


_shared: "weakref.WeakValueDictionary[None, KeptArenas]" = weakref.WeakValueDictionary()


def kept_arenas() -> KeptArenas:
    """Gives those that all frozen programs share. They are freed with the last of these."""
    return _shared.setdefault(None, KeptArenas())
