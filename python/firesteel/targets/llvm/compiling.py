"""From a kernel to its linked machine code."""

from ...ir.kernel import signature
from ...ir.target import Generated, KernelRequest
from ...runtime.cpu import CpuKernel, checksum_of
from .assemble import Assembler
from .function import Function
from .isa import Cpu
from .link import link


def assembled(
    request: KernelRequest, function: Function, assembler: Assembler, cpu: Cpu
) -> Generated:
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
    return Generated(kernel, function.text)
