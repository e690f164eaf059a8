"""The CPU target: LLVM IR with explicit vectors, compiled in this process."""

from collections.abc import Sequence

from ...context.options import Options
from ...ir.target import Generated, KernelRequest
from .assemble import Assembler
from .compiling import assembled
from .function import write_function
from .isa import Cpu, host


def compile_kernels(
    requests: Sequence[KernelRequest], options: Options, cpu: Cpu | None = None
) -> list[Generated]:
    cpu = cpu or host()
    assembler = Assembler(cpu)
    return [assembled(r, write_function(r, cpu), assembler, cpu) for r in requests]
