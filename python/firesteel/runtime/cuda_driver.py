"""Loads cubins and launches them through the CUDA driver, on torch's current stream.

Triton's own launcher would need a C compiler, and Triton itself, at every warm start. NVIDIA's
`cuda-bindings` would not save this file: a launch has to be made from Rust to be cheap, and torch
does not bring that package with every Python or from every source.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

from .._compat.gpu.cuda import stream_getter
from .._compat.gpu.triton_compiler import Binary
from .._core.launch import GpuLaunch

# The driver's functions, as cuda.h declares them. Each returns zero or an error code.
PROTOTYPES = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_void_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
_FOR_A_LAUNCH = ("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        for name, parameters in PROTOTYPES.items():
            getattr(library, name).argtypes = parameters
        # A captured CUDA graph may outlive its program, so modules stay loaded: once each.
        self._functions: dict[tuple[int, Binary], c_void_p] = {}
        self.call("cuInit", 0)

    def call(self, name: str, *args: object) -> None:
        if code := getattr(self.library, name)(*args):
            raise self.error(name, code)

    def error(self, name: str, code: int) -> RuntimeError:
        text = c_char_p()
        self.library.cuGetErrorString(code, byref(text))
        return RuntimeError(f"CUDA error {code} in {name}: {(text.value or b'unknown').decode()}")

    def primary_context(self, index: int) -> c_void_p:
        """Gets the context that torch uses for a device."""
        device, context = c_int(), c_void_p()
        self.call("cuDeviceGet", byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        return context

    def within(self, context: c_void_p, name: str, *args: object) -> None:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            self.call(name, *args)
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def function(self, binary: Binary, index: int) -> c_void_p:
        if (index, binary) not in self._functions:
            call = functools.partial(self.within, self.primary_context(index))
            module, function = c_void_p(), c_void_p()
            call("cuModuleLoadData", byref(module), binary.cubin)
            call("cuModuleGetFunction", byref(function), module, binary.entry.encode())
            if binary.shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
                attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, attribute, binary.shared_bytes)
            self._functions[index, binary] = function
        return self._functions[index, binary]

    def launcher(self, binary: Binary, types: Sequence[str], index: int) -> GpuLaunch:
        """Makes a function of the number of programs and the arguments, with addresses."""
        floats = types.count("fp64")
        return GpuLaunch(
            [_address(getattr(self.library, name)) for name in _FOR_A_LAUNCH],
            (_address(self.function(binary, index)), _address(self.primary_context(index))),
            (binary.threads, binary.shared_bytes),
            (len(types) - floats, floats, binary.hidden_pointers),
            functools.partial(stream_getter(), index),
            functools.partial(self.error, "cuLaunchKernel"),
        )


def _address(pointer: c_void_p) -> int:
    return ctypes.cast(pointer, c_void_p).value or 0


@functools.cache
def driver() -> Driver:
    return Driver(ctypes.CDLL("libcuda.so.1"))
