"""Loads cubins and launches them through the CUDA driver, on torch's current stream.

Triton's own launcher would need a C compiler, and Triton itself, at every warm start.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from .._compat.cuda import stream_getter
from .._compat.triton_compiler import Binary

_Extra: Any = c_char_p * 5  # It also takes integers, as addresses.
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
CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE = 1, 2
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024
_MOST_PROGRAMS = 2**31 - 1
_PACKED = {"i32": "i", "i64": "q", "fp64": "d"}


class Driver:
    def __init__(self, library: Any) -> None:
        self.library = library
        for name, parameters in PROTOTYPES.items():
            getattr(library, name).argtypes = parameters
        # A captured CUDA graph may outlive its program, so modules stay loaded: once each.
        self._functions: dict[tuple[int, Binary], c_void_p] = {}
        self.call("cuInit", 0)

    def call(self, name: str, *args: Any) -> None:
        if code := getattr(self.library, name)(*args):
            raise self.error(name, code)

    def error(self, name: str, code: int) -> RuntimeError:
        text = c_char_p()
        self.library.cuGetErrorString(code, byref(text))
        return RuntimeError(f"CUDA error {code} in {name}: {(text.value or b'unknown').decode()}")

    def primary_context(self, index: int) -> c_void_p:
        """The context that torch uses for a device."""
        device, context = c_int(), c_void_p()
        self.call("cuDeviceGet", byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        return context

    def within(self, context: c_void_p, name: str, *args: Any) -> None:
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

    def launcher(self, binary: Binary, types: Sequence[str], index: int) -> Callable[..., None]:
        """A function of the number of programs and the arguments, with addresses for pointers."""
        function, context = self.function(binary, index), self.primary_context(index)
        layout = parameter_layout(binary, types)
        pack, size = layout.pack, struct.pack("N", layout.size)
        hidden = (0,) * binary.hidden_pointers
        shape = (1, 1, binary.threads, 1, 1, binary.shared_bytes)
        current_stream = stream_getter()
        current_context, launch_kernel = self.library.cuCtxGetCurrent, self.library.cuLaunchKernel

        def launch(programs: int, *args: float) -> None:
            if programs > _MOST_PROGRAMS:
                raise RuntimeError(f"{binary.entry} needs {programs} blocks; CUDA allows 2**31 - 1")
            packed = pack(*args, *hidden)
            extra = _Extra(
                CU_LAUNCH_PARAM_BUFFER_POINTER, packed, CU_LAUNCH_PARAM_BUFFER_SIZE, size
            )
            call = (function, programs, *shape, current_stream(index), None, extra)
            current = c_void_p()
            current_context(current)
            # Another device may be current, or, in a new thread, none.
            if current.value != context.value:
                self.within(context, "cuLaunchKernel", *call)
            elif code := launch_kernel(*call):
                raise self.error("cuLaunchKernel", code)

        return launch


def parameter_layout(binary: Binary, types: Sequence[str]) -> struct.Struct:
    """A kernel's parameters lie as in a C struct."""
    codes = ["P" if kind.startswith("*") else _PACKED[kind] for kind in types]
    return struct.Struct("".join(codes) + "P" * binary.hidden_pointers)


@functools.cache
def driver() -> Driver:
    return Driver(ctypes.CDLL("libcuda.so.1"))
