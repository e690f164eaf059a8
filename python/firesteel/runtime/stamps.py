"""Tells whether a weight has changed.

torch counts the writes to a tensor, but not all: batch norm updates its statistics unseen, and so
do fused optimisers and writes through `.data` or NumPy. So every byte is accounted for, by the
kernel's record of written pages where there is one, and otherwise by a checksum.
"""

import ctypes

import torch
from torch import Tensor

from .._compat.tensors.examples import VERSION_ATTRIBUTE
from .._core.checksum import Stamp
from . import pages
from .tensors import span_of

# Up to here, a checksum is quicker than a system call.
WATCHED_FROM_BYTES = 32 << 10


def stamp_of(weight: Tensor) -> Stamp:
    """Records a weight that was not made in inference mode."""
    start = weight.data_ptr()
    end = start + span_of(weight) * weight.itemsize
    watch = _watch_whole_pages(weight, start, end)
    spans = [(start, watch.start), (watch.end, end)] if watch else [(start, end)]
    unwatched = [_memory(*span) for span in spans if span[0] < span[1]]
    return Stamp(weight, VERSION_ATTRIBUTE, unwatched, watch.is_clean if watch else None)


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
