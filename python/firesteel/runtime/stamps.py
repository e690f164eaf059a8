"""Tells whether a weight has changed.

torch counts the writes to a tensor, but not all: batch norm updates its statistics unseen, and so
do fused optimisers and writes through `.data`. So contents are compared too, whole if they are
small and otherwise at a few places, and fused optimisers report their steps.
"""

import ctypes
import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat.examples import version_of

WHOLE_BYTES = 64 << 10
_PLACES = 16


class Stamp:
    """It does not keep the tensor alive."""

    __slots__ = ("__weakref__", "_address", "_contents", "_version", "_window", "identity")

    def __init__(self, weight: Tensor) -> None:
        self.identity: int | None = id(weight)
        self._version = version_of(weight)
        self._address = weight.data_ptr()
        self._window = _window(weight)
        self._contents = self._window.tobytes()
        _stamps_for_optimisers().add(weakref.ref(self, _stamps_for_optimisers().discard))

    def holds_for(self, weight: Tensor) -> bool:
        return (
            id(weight) == self.identity
            and version_of(weight) == self._version
            # Only now is the window known to lie in live memory.
            and weight.data_ptr() == self._address
            and self._window.tobytes() == self._contents
        )


def _window(weight: Tensor) -> memoryview:
    """On the bytes that are compared."""
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride()))
    length = (last + 1) * weight.itemsize
    memory = memoryview((ctypes.c_char * length).from_address(weight.data_ptr())).cast("B")
    if length <= WHOLE_BYTES:
        return memory
    words = memory[: length - length % 8].cast("Q")
    return words[:: (len(words) - 1) // (_PLACES - 1)]


@functools.cache
def _stamps_for_optimisers() -> set["weakref.ref[Stamp]"]:
    """Every live stamp. A process that freezes nothing gets no hook."""
    stamps: set[weakref.ref[Stamp]] = set()

    def void_stamps(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return  # A compiled step counts its writes.
        fused = [group for group in optimiser.param_groups if group.get("fused")]
        written = {id(weight) for group in fused for weight in group["params"]}
        for reference in stamps.copy() if written else ():
            if (stamp := reference()) is not None and stamp.identity in written:
                stamp.identity = None

    register_optimizer_step_post_hook(void_stamps)
    return stamps
