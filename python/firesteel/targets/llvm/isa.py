"""A CPU as a value, so that code can be generated for one that is not the host."""

import functools
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from ..._compat.machine import instruction_set, runnable_instruction_sets
from ...errors import CompileError

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str  # LLVM's name for the instructions that code may use.
    lanes: int  # How many float32 a vector register holds.
    registers: int
    tuned_for: str = "generic"  # Orders instructions, and never changes a result.

    @property
    def is_arm(self) -> bool:
        return self.triple == _ARM

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.lanes >= 8

    @property
    def converts_half(self) -> bool:
        return self.has_fma

    def masks(self, itemsize: int) -> bool:
        """Whether one instruction loads or stores only some lanes."""
        return self.lanes == 16 or (self.lanes == 8 and itemsize >= 4)


CPUS = {
    "sse2": Cpu(_X86, "x86-64", 4, 16),
    "avx2": Cpu(_X86, "x86-64-v3", 8, 16),
    "avx512": Cpu(_X86, "x86-64-v4", 16, 32),
    "neon": Cpu(_ARM, "generic", 4, 32),
}


def host() -> Cpu:
    """Gives the CPU that code is being generated for."""
    return _tuned(instruction_set())


@functools.cache
def _tuned(name: str) -> Cpu:
    if name not in CPUS:
        raise CompileError(f"firesteel generates code for x86-64 and AArch64, not for {name}.")
    is_own = name == runnable_instruction_sets()[0]
    return replace(CPUS[name], tuned_for=llvm.get_host_cpu_name()) if is_own else CPUS[name]
