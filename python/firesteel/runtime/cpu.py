"""A CPU kernel as object code, and the step from that to a callable."""

import builtins
import zlib
from dataclasses import dataclass, field

from .._compat.native import THREAD_COUNT, address_of
from .._core.launch import Launch
from .program import CompiledKernel


def checksum_of(code: bytes) -> int:
    return zlib.crc32(code)


@dataclass(frozen=True)
class CpuKernel(CompiledKernel):
    name: str
    code: bytes = field(repr=False)
    checksum: int
    imports: tuple[str, ...]  # The functions that it calls.
    arity: tuple[int, int, int]  # How many tensors, integers and floats it takes.
    parts: int | None  # How many threads its work is worth; None if that depends on sizes.
    failures: tuple[tuple[str, str], ...]  # Of each check: a built-in exception, and its message.

    def load(self) -> Launch:
        import llvmlite.binding as llvm

        # LLVM's loader crashes on a damaged object, and on a function that it cannot find.
        if checksum_of(self.code) != self.checksum:
            raise ValueError(f"the machine code of {self.name} is damaged")
        for name in self.imports:
            if (address := address_of(name)) is None:
                raise ValueError(f"{self.name} calls {name}, which this build of torch lacks")
            llvm.add_symbol(name, address)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
        # An engine for each kernel: names may repeat, and the code is freed with its `Launch`.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(self.code))
        entry = engine.get_function_address(self.name)
        failures = [(getattr(builtins, error), message) for error, message in self.failures]
        return Launch(entry, engine, self.arity, self.parts, failures, _thread_pool())


def _thread_pool() -> tuple[int, int, int, int] | None:
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", THREAD_COUNT)
    run, number, team, wanted = map(address_of, names)
    return (run, number, team, wanted) if run and number and team and wanted else None
