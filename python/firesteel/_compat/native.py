"""Functions in torch's shared libraries, and in those that they link: OpenMP, Sleef and libm."""

import ctypes
import functools

import torch

# `at::get_num_threads()`. On a new thread it also applies `torch.set_num_threads` to OpenMP.
THREAD_COUNT = "_ZN2at15get_num_threadsEv"


@functools.cache
def _torch() -> ctypes.CDLL:
    # A look-up through this handle also searches all that the extension depends on.
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def address_of(name: str) -> int | None:
    function = getattr(_torch(), name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value
