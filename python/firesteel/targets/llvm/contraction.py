"""Gives float32 contractions on the CPU to the extension's kernel, where that beats the library.

The launch is laid out as `rust/src/matmul/arguments.rs` reads it.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._compat.machine import instruction_set
from ..._core.launch import matmul_address
from ...ir.contraction import formula_for, origins_of
from ...ir.kernel import Index, Kernel
from ...ir.plan import Call, Contraction, Plan, View, reads, writes
from ...ir.target import Generated, KernelRequest, KernelTable
from ...runtime.cpu import MATMUL, CpuKernel, checksum_of
from .assemble import Assembler
from .compiling import assembled
from .formulas import LineKernel, epilogue_kernel, operand_kernel
from .function import write_function
from .isa import host
from .link import jump_to
from .matrices import Matrices, as_matrices
from .panels import in_panels

# A smaller result is still in the nearest caches when a kernel of its own reads it.
_SMALLEST_FUSED = 1 << 14
# `lea rcx, [rip + 25]` and a `nop`: the description is the fourth argument, and starts at byte 32.
_POINT_AT_DESCRIPTION = bytes.fromhex("488d0d1900000090")
_DESCRIPTION, _FIRST_FORMULA, _ALIGNMENT = 32, 128, 64


class _Fused(NamedTuple):
    matrices: Matrices
    operand: LineKernel | None
    epilogue: LineKernel | None
    is_packed: bool


def fuses(plan: Plan, step: Contraction) -> bool:
    """Whether its formulas can run inside the kernel, and gain by it."""
    if step.epilogue and plan.hint(step.result.numel) < _SMALLEST_FUSED:
        return False
    return _fused(plan, step) is not None


def own_call(plan: Plan, step: Contraction, compiled: KernelTable) -> Call | None:
    if (fused := _fused(plan, step)) is None:
        return None
    kind, result, left, right, bias, window = fused.matrices
    formulas, is_packed = (fused.operand, fused.epilogue), fused.is_packed
    operands = [result, left, right, bias or result]
    streams = [stream for formula in filter(None, formulas) for stream in formula.streams]
    names = [x.buffer for x in operands] + [x.buffer for x in streams]
    numbers = (
        *result.sizes,
        left.sizes[2],
        int(bias is not None),
        *[number for x in operands for number in _layout(x)],
        *[number for x in streams for number in (*x.layout, x.dtype.itemsize)],
        *window,
    )
    key = MATMUL, kind, is_packed, *[formula and formula.kernel for formula in formulas]
    generated = compiled.get(key) or _linked(
        (kind, is_packed), formulas, (len(names), len(numbers), 0), compiled
    )
    compiled[key] = generated
    args = (*[plan.buffers[name].view() for name in names], *numbers)
    written, origins = frozenset({result.buffer, *writes(step)}), origins_of(step)
    return Call(
        generated.kernel, args, {}, None, "library", step.op, written, True, origins, generated.text
    )


def _fused(plan: Plan, step: Contraction) -> _Fused | None:
    is_float32 = all(x.dtype is torch.float32 for x in (step.result, *step.operands))
    if not is_float32 or step.result.device.type != "cpu":
        return None
    if matmul_address(instruction_set()) is None or not (matrices := as_matrices(plan, step)):
        return None
    operand = epilogue = None
    packed = in_panels(plan, step) if len(step.formulas) == 1 else None
    if packed:
        matrices = packed
    elif step.formulas:
        right = matrices.right
        formula = formula_for(step, right)
        if formula is None or len(step.formulas) > 1 or step.window or 1 in right.sizes[1:]:
            return None
        # Only an operand that is converted takes less time to compute again than to store.
        if not any(instr.op == "cast" for instr in formula.body):
            return None
        by_columns = right.strides[1] == 1
        operand = operand_kernel(formula, right.permuted((0, 2, 1)) if by_columns else right)
        if operand is None:
            return None
        # It has no memory. Its strides say which way its lines run.
        right = matrices.left.restrided(right.sizes, (0, int(by_columns), int(not by_columns)))
        matrices = matrices._replace(right=right)
    if step.epilogue:
        sums = matrices.result
        place = None if step.keeps_result else _overwritten(plan, step.epilogue, sums)
        place = place or sums.buffer
        if not (epilogue := epilogue_kernel(step.epilogue, sums, place)):
            return None
        result = View(place, sums.dtype, sums.device, sums.sizes, sums.strides, sums.offset)
        matrices = matrices._replace(result=result)
    return _Fused(matrices, operand, epilogue, packed is not None)


def _overwritten(plan: Plan, epilogue: Kernel, sums: View) -> str | None:
    """Finds a buffer that the epilogue fills just where the sums lie, and so can hold them."""
    accesses = list(epilogue.accesses())
    (index,) = [instr.attr.index for instr in accesses if instr.attr.buffer == sums.buffer]
    loaded = set(map(plan.storage, reads(epilogue)))
    for store in accesses:
        name = store.attr.buffer
        fits = (store.op, store.dtype, store.attr.index) == ("store", sums.dtype, index)
        is_alone = sum(instr.attr.buffer == name for instr in accesses) == len(store.args) == 1
        if fits and is_alone and plan.storage(name) not in loaded:
            return name
    return None


def _layout(x: View) -> list[Index]:
    """Lists a view's offset and strides. A dim of size 1 is broadcast."""
    return [x.offset, *[0 if size == 1 else stride for size, stride in zip(x.sizes, x.strides)]]


def _linked(
    settings: tuple[int, bool],
    formulas: Sequence[LineKernel | None],
    arity: tuple[int, int, int],
    compiled: KernelTable,
) -> Generated:
    """Builds code that calls the extension with a description, which the formulas' code follows."""
    jump = jump_to(MATMUL)
    code = bytearray((_POINT_AT_DESCRIPTION + jump.code).ljust(_FIRST_FORMULA, b"\0"))
    imports = [(name, place + len(_POINT_AT_DESCRIPTION)) for name, place in jump.imports]
    description, texts = [], []
    for formula in formulas:
        if formula is None:
            description += [0] * 4
            continue
        kernel, text = _compiled(formula, compiled)
        assert isinstance(kernel, CpuKernel)
        code += bytes(-len(code) % _ALIGNMENT)
        pitched = sum(1 << at for at, x in enumerate(formula.streams) if x.layout[2] != 0)
        description += [len(code) - _DESCRIPTION, len(formula.streams), formula.unit, pitched]
        imports += [(name, place + len(code)) for name, place in kernel.imports]
        code += kernel.code
        texts.append(text)
    struct.pack_into("<10Q", code, _DESCRIPTION, *description, *settings)
    whole = bytes(code)
    kernel = CpuKernel("matmul", whole, checksum_of(whole), tuple(imports), arity, None, ())
    return Generated(kernel, "\n".join(texts))


def _compiled(formula: LineKernel, compiled: KernelTable) -> Generated:
    key = MATMUL, formula.kernel
    if (generated := compiled.get(key)) is None:
        request, cpu = KernelRequest("formula", formula.kernel, formula.hints), host()
        function = write_function(request, cpu, is_shared=False)
        generated = compiled[key] = assembled(request, function, Assembler(cpu), cpu)
    return generated
