"""torch's CUDA graphs, as far as replaying a launcher needs them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..collector import collection_postponed

_Result = TypeVar("_Result")

DEVICE_TYPE = "cuda"


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Capturer:
    """Captures graphs whose temporaries share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # The default stream cannot be captured.
        self._pool = torch.cuda.graph_pool_handle()
        self._first: Any = None  # A pool cannot be used again once its last graph has died.

    def capture(self, work: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        """What replays the work, and what it returned. Its kernels have not run yet.

        `torch.cuda.graph` does the same, but also empties the allocator's cache each time.
        """
        graph = torch.cuda.CUDAGraph()
        # Beginning a capture resets the generator's state on the GPU, which replays also use.
        torch.cuda.synchronize(self._device)
        # A collection that destroyed another graph meanwhile would spoil the capture.
        with (
            collection_postponed(),
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
        ):
            # In the default mode, a data loader's thread that pins memory would be an error.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
                self._first = self._first or graph
        torch.cuda.synchronize(self._device)
        return graph.replay, result


def borrowed_memory(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage, as a flat tensor that does not keep it allocated."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    count = owner.nbytes() // tensor.element_size()
    return tensor.new_empty(0).set_(storage, 0, (count,), (1,))


def is_marked_static(tensor: torch.Tensor) -> bool:
    """By `torch._dynamo.mark_static_address`, as a static KV cache is."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, if all have one type."""
    torch._foreach_copy_(targets, sources)
