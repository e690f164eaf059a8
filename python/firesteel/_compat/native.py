"""Functions in torch's shared libraries, and in those that they link: OpenMP, Sleef and libm."""

import ctypes
import functools

import torch

# `at::get_num_threads()`. On a new thread it also applies `torch.set_num_threads` to OpenMP.
THREAD_COUNT = "_ZN2at15get_num_threadsEv"
# The C functions that describe a tensor, in the order in which `MemoryCheck` takes them.
TENSOR_QUERIES = (
    *("aoti_torch_get_storage_size", "aoti_torch_get_storage_offset", "aoti_torch_get_dim"),
    *("aoti_torch_get_sizes", "aoti_torch_get_strides", "aoti_torch_get_dtype"),
    "aoti_torch_dtype_element_size",
)


@functools.cache
def _torch() -> ctypes.CDLL:
    # A look-up through this handle also searches all that the extension depends on.
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def address_of(name: str) -> int | None:
    """Find the function that torch itself calls, which a preloaded library may have replaced."""
    function = getattr(ctypes.CDLL(None), name, None) or getattr(_torch(), name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def madvise(address: int, length: int, advice: int) -> None:
    """A system that refuses is no error."""
    _torch().madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


@functools.cache
def direct_data_pointers() -> tuple[int, int, list[type]] | None:
    """Find how to read a data pointer without Python. None if tensors are laid out otherwise.

    Returns a C function, where a Python tensor holds its argument, and the types that may use it.
    """
    read, offset = address_of("aoti_torch_get_data_ptr"), object.__basicsize__
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        probe = torch.empty(0, device="cpu")
        is_held = ctypes.c_size_t.from_address(id(probe) + offset).value == probe._cdata
    return (read, offset, [torch.Tensor, torch.nn.Parameter]) if read and is_held else None
