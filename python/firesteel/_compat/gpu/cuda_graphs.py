"""torch's CUDA graphs, as far as replaying a launcher needs them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from ...context.collector import collection_postponed
from ..runtime import reinterpret

_Result = TypeVar("_Result")

DEVICE_TYPE = "cuda"
# Held to capture and to replay: torch's generator has one state for all of a device's graphs.
LOCK = threading.RLock()

# torch's allocators keep pointers to a graph whose capture it could not end.
_spoilt: list[torch.cuda.CUDAGraph] = []
# `_foreach_copy_` lacks some of the others, such as the type of flash attention's seed.
_COPIED_AS_THEY_ARE = frozenset(
    {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool}
)


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Make a stream to capture on, since the default one cannot be captured."""
    return torch.cuda.Stream(device)


class Capturer:
    """Captures graphs whose temporaries share one pool of memory."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self.growth: list[int] = []  # The bytes that each capture has added to the pool.
        self.start_afresh()

    def start_afresh(self) -> None:
        """Give later captures a new pool. The old one is freed with the last of its graphs."""
        self._pool = torch.cuda.graph_pool_handle()
        # A pool cannot be used again once its last graph has died.
        self._first: torch.cuda.CUDAGraph | None = None
        self.growth.clear()

    def capture(self, work: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        """Capture the work without running its kernels. Returns what replays it, and its result.

        `torch.cuda.graph` does the same, but also waits for the device and empties the cache.
        """
        graph, device = torch.cuda.CUDAGraph(), self._stream.device
        caller, reserved = torch.cuda.current_stream(device), _reserved_after_making_room(device)
        # Beginning a capture resets the generator's state on the GPU, which replays also use.
        self._stream.wait_stream(caller)
        # A collection that destroyed another graph meanwhile would spoil the capture.
        with collection_postponed(), torch.cuda.device(device), torch.cuda.stream(self._stream):
            _begin(graph, self._pool)
            try:
                result = work()
            finally:
                self._end(graph)
        caller.wait_stream(self._stream)
        self.growth.append(torch.cuda.memory_reserved(device) - reserved)
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _spoilt.append(graph)
            _leave_capture(self._stream.device, self._pool)
            self.start_afresh()
            raise
        self._first = self._first or graph


def _begin(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    # It makes the generator's state, which is later updated outside inference mode too.
    with torch.inference_mode(False):
        # In the default mode, a data loader's thread that pins memory would be an error.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]


def _leave_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell torch's allocator and generator that a spoilt capture has ended."""
    with suppress(RuntimeError):  # A torch that has told the allocator itself raises here.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    # Only the end of a sound capture tells the generator.
    graph = torch.cuda.CUDAGraph()
    _begin(graph, torch.cuda.graph_pool_handle())
    torch.zeros((), device=device)  # An empty graph is a warning.
    graph.capture_end()


def _reserved_after_making_room(device: torch.device) -> int:
    """Empty a large cache, which a capture can neither use nor empty. Returns reserved bytes."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if cached > torch.cuda.mem_get_info(device)[0]:
        torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def borrowed_memory(tensor: torch.Tensor) -> torch.Tensor:
    """View all of a tensor's storage as a flat tensor that does not keep it allocated."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    count = owner.nbytes() // tensor.element_size()
    return tensor.new_empty(0).set_(storage, 0, (count,), (1,))


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """View the same elements in a tensor that has no history and does not keep them allocated."""
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return reinterpret(borrowed_memory(tensor), *layout)


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_marked_static(tensor: torch.Tensor) -> bool:
    """Whether `torch._dynamo.mark_static_address` has marked it, as it has a static KV cache."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy flat tensors of one type, in one launch."""
    if targets[0].dtype not in _COPIED_AS_THEY_ARE:
        targets, sources = ([x.view(torch.uint8) for x in each] for each in (targets, sources))
    torch._foreach_copy_(targets, sources)
