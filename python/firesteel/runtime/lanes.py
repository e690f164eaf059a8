"""The memory that CUDA graphs are captured into, and the recordings that lie in it."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat.gpu import cuda_graphs

Recorded = TypeVar("Recorded")

# A pool smaller than this is not worth capturing its graphs again for.
_NEGLIGIBLE_BYTES = 64 << 20


@dataclass(slots=True)
class Shelf(Generic[Recorded]):
    """What one function keeps in one pool."""

    recordings: dict[Hashable, Recorded] = field(default_factory=dict)
    # For each form of call, the memory that its inputs are copied to, by their positions.
    staging: dict[Hashable, dict[int, torch.Tensor]] = field(default_factory=dict)


class Pool:
    """Memory for graphs that never need it at the same time."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.capturer = cuda_graphs.Capturer(stream)
        self.shelves: weakref.WeakKeyDictionary[object, Shelf[object]] = weakref.WeakKeyDictionary()
        self._lease: StorageWeakRef | None = None

    def lease(self) -> torch.Tensor:
        """Makes a tensor that keeps the pool taken for as long as it lives."""
        token = torch.empty(0, device="cpu")
        self._lease = StorageWeakRef(token.untyped_storage())
        return token

    @property
    def is_taken(self) -> bool:
        return self._lease is not None and not self._lease.expired()

    @property
    def is_wasteful(self) -> bool:
        """Whether it has grown in many steps, as it does when each call is larger than the last."""
        growth = self.capturer.growth
        return sum(growth) > max(2 * max(growth, default=0), _NEGLIGIBLE_BYTES)

    def renew(self) -> None:
        """Lets go of the memory, and so of all that was recorded in it."""
        self.shelves.clear()
        self.capturer.start_afresh()


class Lane:
    """What the graphs that replay on one stream share. They never overlap in time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = cuda_graphs.capture_stream(device)
        # For graphs that leave nothing behind.
        self.scratch = Pool(self._stream)
        # Each holds the saved activations of one forward call until its backward.
        self._keeping: list[Pool] = []
        # Backward gets plain views of the weights, and knows them by these storages.
        self.weights: set[int] = set()

    def free_pool(self) -> Pool:
        """Finds the first pool that no backward waits for, so each step gets the same."""
        for pool in self._keeping:
            if not pool.is_taken:
                return pool
        self._keeping.append(Pool(self._stream))
        return self._keeping[-1]


_lanes: "weakref.WeakValueDictionary[Hashable, Lane]" = weakref.WeakValueDictionary()


def lane_of(device: torch.device, stream: int) -> Lane:
    """Gets a stream's lane, which lasts as long as some function that has run on it."""
    lane = _lanes[device, stream] = _lanes.get((device, stream)) or Lane(device)
    return lane
