"""Tells whether a weight has changed.

torch counts the writes to a tensor, but not all: batch norm updates its statistics unseen, and so
do fused optimisers and writes through `.data` or NumPy. So every byte is accounted for, by the
kernel's record of written pages where there is one, and otherwise by a checksum.
"""

import ctypes

import torch
from torch import Tensor

from .._compat.native import direct_data_pointers
from .._core.checksum import Checksums
from . import pages
from .tensors import span_of

# Up to here, a checksum is quicker than a system call.
WATCHED_FROM_BYTES = 32 << 10


class Stamp:
    """Records some weights, and keeps none of them alive."""

    def __init__(self, checksums: Checksums, watches: list[pages.Watch]) -> None:
        self._checksums, self._watches = checksums, watches
        self._faults: object = None

    @classmethod
    def of(cls, weights: list[Tensor]) -> "Stamp":
        spans, watches = [], []
        for weight in weights:
            start = weight.data_ptr()
            end = start + span_of(weight) * weight.itemsize
            watch = _watch_whole_pages(weight, start, end)
            spans += [(start, watch.start), (watch.end, end)] if watch else [(start, end)]
            watches += [watch] if watch else []
        unwatched = [_memory(*span) for span in spans if span[0] < span[1]]
        return cls(Checksums(weights, unwatched, direct_data_pointers()), watches)

    @classmethod
    def joined(cls, stamps: list["Stamp"]) -> "Stamp":
        """Makes the stamp of all their weights, in order."""
        watches = [watch for stamp in stamps for watch in stamp._watches]
        return cls(Checksums.joined([stamp._checksums for stamp in stamps]), watches)

    def holds_for(self, weights: list[Tensor]) -> bool:
        if not self._checksums.hold_for(weights):
            return False
        # The first write to a watched page is a page fault.
        if self._watches and (faults := pages.fault_count()) != self._faults:
            if not all(watch.is_clean() for watch in self._watches):
                return False
            self._faults = faults
        return True


def _watch_whole_pages(weight: Tensor, start: int, end: int) -> pages.Watch | None:
    """Watches the pages inside a weight. Those at its ends hold other things too."""
    start, end = start + -start % pages.PAGE_BYTES, end - end % pages.PAGE_BYTES
    if end - start < WATCHED_FROM_BYTES or _is_written_from_outside(weight):
        return None
    return pages.watch(start, end)


def _is_written_from_outside(weight: Tensor) -> bool:
    """Whether another process or a GPU can write to it, which this process's pages do not show."""
    storage = weight.untyped_storage()
    if storage.is_shared() or (torch.cuda.is_initialized() and weight.is_pinned()):
        return True
    # Only memory from torch's own allocator can be resized.
    return not storage.resizable() and pages.is_mapped_shared(weight.data_ptr())


def _memory(start: int, end: int) -> memoryview:
    return memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")
