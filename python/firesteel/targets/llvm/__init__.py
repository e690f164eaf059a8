"""The CPU target: LLVM IR with explicit vectors, compiled in this process."""

from collections.abc import Sequence

from ...context.options import Options
from ...ir.kernel import signature
from ...ir.target import Generated, KernelRequest
from ...runtime.cpu import CpuKernel, checksum_of
from .assemble import Assembler
from .function import write_function
from .isa import Cpu, host
from .link import link


def compile_kernels(
    requests: Sequence[KernelRequest], options: Options, cpu: Cpu | None = None
) -> list[Generated]:
    cpu = cpu or host()
    assembler = Assembler(cpu)
    generated = []
    for request in requests:
        function = write_function(request, cpu)
        code, imports = link(assembler.object_code(function.text), cpu.is_arm)
        buffers, symbols, scalars = signature(request.kernel)
        kernel = CpuKernel(
            name=request.name,
            code=code,
            checksum=checksum_of(code),
            imports=imports,
            arity=(len(buffers), len(symbols), len(scalars)),
            parts=function.parts,
            failures=tuple((error, message) for error, message in function.failures),
        )
        generated.append(Generated(kernel, function.text))
    return generated
