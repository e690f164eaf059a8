"""Gives float32 contractions on the CPU to the extension's kernel, where that beats the library.

The launch is laid out as `rust/src/matmul/arguments.rs` reads it.
"""

from collections import Counter
from typing import NamedTuple

import torch

from ...ir.contraction import formula_for, origins_of
from ...ir.kernel import Index, Kernel
from ...ir.layout import layout_of
from ...ir.plan import Call, Contraction, Plan, View, writes
from ...ir.target import Generated, KernelRequest, KernelTable
from .extension import compile_callee, extension_kernel, has_extension_kernel
from .formulas import LineKernel, epilogue_kernel, operand_kernel
from .matrices import Matrices, as_matrices
from .panels import in_panels

# A smaller result is still in the nearest caches when a kernel of its own reads it.
_SMALLEST_FUSED = 1 << 14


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
    key = kind, is_packed, *[formula and formula.kernel for formula in formulas]
    if (generated := compiled.get(key)) is None:
        description = [kind, *[x for f in formulas for x in _described(f, compiled)], is_packed]
        arity = len(names), len(numbers), 0
        generated = compiled[key] = extension_kernel("matmul", description, arity)
    args = (*[plan.buffers[name].view() for name in names], *numbers)
    written, origins = frozenset({result.buffer, *writes(step)}), origins_of(step)
    return Call(
        generated.kernel, args, {}, None, "library", step.op, written, True, origins, generated.text
    )


def _fused(plan: Plan, step: Contraction) -> _Fused | None:
    is_float32 = all(x.dtype is torch.float32 for x in (step.result, *step.operands))
    if not is_float32 or step.result.device.type != "cpu":
        return None
    if not has_extension_kernel() or not (matrices := as_matrices(plan, step)):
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
        operand = operand_kernel(
            formula, right.permuted((0, 2, 1)) if by_columns else right, by_columns
        )
        if operand is None:
            return None
        # It has no memory. Its strides say which way its lines run.
        right = matrices.left.restrided(right.sizes, (0, int(by_columns), int(not by_columns)))
        matrices = matrices._replace(right=right)
    if step.epilogue:
        free = () if step.keeps_result else _overwritten(plan, step.epilogue)
        if not (found := epilogue_kernel(step.epilogue, matrices.result, free)):
            return None
        epilogue, matrices = found[0], matrices._replace(result=found[1])
    return _Fused(matrices, operand, epilogue, packed is not None)


def _overwritten(plan: Plan, epilogue: Kernel) -> list[str]:
    """Lists the buffers that can hold the sums: the epilogue only stores to them, once a point."""
    accesses = list(epilogue.accesses())
    uses = Counter(plan.storage(instr.attr.buffer) for instr in accesses)
    return [
        store.attr.buffer
        for store in accesses
        if store.op == "store"
        and uses[plan.storage(store.attr.buffer)] == len(store.args) == 1
        and layout_of(store.attr.index, epilogue.outer)
    ]


def _layout(x: View) -> list[Index]:
    """Lists a view's offset and strides. A dim of size 1 is broadcast."""
    return [x.offset, *[0 if size == 1 else stride for size, stride in zip(x.sizes, x.strides)]]


def _described(formula: LineKernel | None, compiled: KernelTable) -> list[int | Generated]:
    """Lists the words of a `FormulaCode`."""
    if formula is None:
        return [0] * 4
    code = compile_callee(KernelRequest("formula", formula.kernel, formula.hints), compiled)
    pitched = sum(1 << at for at, x in enumerate(formula.streams) if x.layout[2] != 0)
    return [code, len(formula.streams), formula.unit, pitched]
