"""A stand-in for libcuda, called through ctypes as the real one is.

Device memory is host memory here, and a launch runs the kernel's source in Triton's interpreter.
"""

import ctypes
import threading
from typing import NamedTuple

from firesteel._compat.gpu.triton_interpreter import interpret
from firesteel.runtime.cuda_driver import PROTOTYPES

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, MISALIGNED = 1, 201, 400, 716
_MESSAGE = ctypes.c_char_p(b"the driver's own words")
_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp64": ctypes.c_double}


def parameter_types(binary, source):
    given = [ctypes.c_uint64 if kind[0] == "*" else _TYPES[kind] for kind in source.types]
    return given + [ctypes.c_uint64] * binary.hidden_pointers


class Launch(NamedTuple):
    source: object
    context: int
    stream: int
    programs: int


def context_of(index):
    return 0x7F00_0000_1000 + index


def stream_of(index):
    return 0x7F00_0000_2000 + index


class FakeCuda:
    def __init__(self):
        self.sources = {}  # By binary: all that was compiled.
        self.modules = []  # Each a binary and the context that it was loaded in.
        self.launches = []
        self.shared_limits = {}
        self.failure = 0
        self._threads = threading.local()
        for name, parameters in PROTOTYPES.items():
            function = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(
                self._checked(getattr(self, name))
            )
            setattr(self, name, function)

    def _checked(self, method):
        def call(*args):
            # An exception cannot cross ctypes.
            try:
                return method(*args) or 0
            except Exception as error:
                print(repr(error))
                return INVALID_VALUE

        return call

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [None])

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorString(self, code, text):
        text[0] = ctypes.cast(_MESSAGE, ctypes.c_void_p).value

    def cuDeviceGet(self, device, index):
        device[0] = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = context_of(device)

    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadData(self, module, image):
        if self.contexts[-1] is None:
            return INVALID_CONTEXT
        binary = next(b for b in self.sources if ctypes.string_at(image, 256) == b.cubin[:256]
                      and ctypes.string_at(image, len(b.cubin)) == b.cubin)  # fmt: skip
        self.modules.append((binary, self.contexts[-1]))
        module[0] = len(self.modules)

    def cuModuleGetFunction(self, function, module, name):
        assert name.decode() == self.modules[module - 1][0].entry
        function[0] = module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self.shared_limits[function] = value

    def cuLaunchKernel(self, function, programs, *rest):
        *shape, shared, stream, parameters, extra = rest
        binary, context = self.modules[function - 1]
        source = self.sources[binary]
        if self.failure or context != self.contexts[-1]:
            return self.failure or INVALID_HANDLE
        assert programs > 0 and shape == [1, 1, 32 * source.warps, 1, 1] and extra is None
        assert binary.shared_bytes <= shared <= self.shared_limits.get(function, 48 * 1024)
        kinds = parameter_types(binary, source)
        places = (ctypes.c_void_p * len(kinds)).from_address(parameters)
        words = [kind.from_address(place).value for kind, place in zip(kinds, places)]
        args, hidden = words[: len(source.types)], words[len(source.types) :]
        assert not any(hidden)
        if any(arg % multiple for arg, multiple in zip(args, source.multiples)):
            return MISALIGNED
        self.launches.append(Launch(source, context, stream, programs))
        assert not interpret(source)(programs, *args)
