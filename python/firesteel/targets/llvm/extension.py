"""Kernels that are the extension's contraction kernel, with generated code for it to call."""

import struct
from collections.abc import Sequence
from enum import IntEnum

from ..._compat.machine import instruction_set
from ..._core.launch import matmul_address
from ...ir.target import Generated, KernelRequest, KernelTable
from ...runtime.cpu import MATMUL, CpuKernel, checksum_of
from .assemble import Assembler
from .compiling import assembled
from .function import write_function
from .isa import host
from .link import jump_to

# `lea rcx, [rip + 25]` and a `nop`: the description is the fourth argument, and starts at byte 32.
_POINT_AT_DESCRIPTION = bytes.fromhex("488d0d1900000090")
_DESCRIPTION, _FIRST_CALLEE, _ALIGNMENT = 32, 128, 64


class ExtensionJob(IntEnum):
    """What the extension is to do, as `Kind` in rust/src/matmul."""

    MATMUL = 0
    CONVOLUTION = 1
    DEPTHWISE = 2
    ATTENTION = 3
    INT4 = 4
    WEIGHT_GRADIENT = 5
    INT8 = 6
    SORT = 7
    PAIR = 8


def has_extension_kernel() -> bool:
    return matmul_address(instruction_set()) is not None


def compile_callee(request: KernelRequest, compiled: KernelTable) -> Generated:
    """Compiles a kernel that one thread runs whole."""
    key = MATMUL, request.kernel
    if (generated := compiled.get(key)) is None:
        cpu = host()
        function = write_function(request, cpu, is_shared=False)
        generated = compiled[key] = assembled(request, function, Assembler(cpu), cpu)
    return generated


def extension_kernel(
    name: str,
    description: Sequence[int | Generated],
    arity: tuple[int, int, int],
    failures: tuple[tuple[str, str], ...] = (),
) -> Generated:
    """Builds code that calls the extension with a description, in which a kernel is its offset."""
    jump = jump_to(MATMUL)
    code = bytearray((_POINT_AT_DESCRIPTION + jump.code).ljust(_FIRST_CALLEE, b"\0"))
    imports = [(function, at + len(_POINT_AT_DESCRIPTION)) for function, at in jump.imports]
    words, texts = [], []
    for part in description:
        if isinstance(part, int):
            words.append(part)
            continue
        assert isinstance(part.kernel, CpuKernel)
        code += bytes(-len(code) % _ALIGNMENT)
        words.append(len(code) - _DESCRIPTION)
        imports += [(function, at + len(code)) for function, at in part.kernel.imports]
        code += part.kernel.code
        texts.append(part.text)
    struct.pack_into(f"<{len(words)}Q", code, _DESCRIPTION, *words)
    whole = bytes(code)
    kernel = CpuKernel(name, whole, checksum_of(whole), tuple(imports), arity, None, failures)
    return Generated(kernel, "\n".join(texts))
