"""A CPU kernel as machine code, and the step from that to a callable."""

import builtins
import struct
import zlib
from dataclasses import dataclass, field

from .._compat.machine import instruction_set
from .._compat.native import THREAD_COUNT, address_of, direct_data_pointers
from .._core.launch import Launch, matmul_address
from .program import CompiledKernel

# The one function that a kernel imports from the extension, not from torch. Saved files call it, so
# one that takes other arguments or other panels needs another name, and this one has to stay.
MATMUL = "firesteel_matmul"


def checksum_of(code: bytes) -> int:
    return zlib.crc32(code)


@dataclass(frozen=True)
class CpuKernel(CompiledKernel):
    name: str
    code: bytes = field(repr=False)  # Linked, with its entry first. It holds no address.
    checksum: int
    imports: tuple[tuple[str, int], ...]  # Each function that it calls, and where its address goes.
    arity: tuple[int, int, int]  # How many tensors, integers and floats it takes.
    parts: int | None  # How many threads its work is worth; None if that depends on sizes.
    failures: tuple[tuple[str, str], ...]  # Of each check: a built-in exception, and its message.

    def load(self) -> Launch:
        if checksum_of(self.code) != self.checksum:
            raise ValueError(f"the machine code of {self.name} is damaged")
        code = bytearray(self.code)
        for name, place in self.imports:
            address = matmul_address(instruction_set()) if name == MATMUL else address_of(name)
            if address is None:
                raise ValueError(f"{self.name} calls {name}, which this build of torch lacks")
            struct.pack_into("<Q", code, place, address)
        failures = [(getattr(builtins, error), message) for error, message in self.failures]
        pool, direct = _thread_pool(), direct_data_pointers()
        return Launch(bytes(code), self.arity, self.parts, failures, pool, direct)


def _thread_pool() -> tuple[int, ...] | None:
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", THREAD_COUNT)
    found = tuple(address_of(name) or 0 for name in (*names, "GOMP_barrier"))
    return found if all(found) else None
