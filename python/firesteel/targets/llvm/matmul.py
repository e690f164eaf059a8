"""Gives float32 matmuls on the CPU to the extension's own kernel, where that beats the library."""

from dataclasses import replace

import torch

from ..._compat.machine import instruction_set
from ..._core.launch import matmul_address
from ...ir.kernel import Index
from ...ir.plan import Call, Plan, View
from ...runtime.cpu import MATMUL, CpuKernel, checksum_of
from .link import jump_to

_MATMULS = frozenset(f"aten.{op}.default" for op in ("mm", "addmm", "bmm", "baddbmm"))
# The kernel computes a whole vector of columns, so most of its work on a narrower result is wasted.
_FEWEST_COLUMNS = 8
_SMALL = 1 << 12  # With so few multiplications, the cost of the call is all that counts.


def use_own_matmul(plan: Plan) -> Plan:
    if matmul_address(instruction_set()) is None:
        return plan
    code, imports = jump_to(MATMUL)
    kernel = CpuKernel("matmul", code, checksum_of(code), imports, (4, 21, 0), None, ())
    steps = [
        replace(step, target=kernel, args=args, kwargs={})
        if isinstance(step, Call) and (args := _arguments(plan, step))
        else step
        for step in plan.steps
    ]
    return replace(plan, steps=tuple(steps))


def _arguments(plan: Plan, call: Call) -> tuple[View | Index, ...] | None:
    """In the order of `Arguments` in rust/src/matmul."""
    if call.op not in _MATMULS or set(call.kwargs) != {"out"}:
        return None
    *bias, left, right = call.args
    operands = [call.kwargs["out"], left, right, *bias]
    if not all(map(_is_float32_on_cpu, operands)):
        return None
    result, left, right, *bias = map(_as_batch, operands)
    if result.strides[2] != 1:
        result, right, left, *bias = (x.permuted((0, 2, 1)) for x in (result, left, right, *bias))
    sizes = (*result.sizes, left.sizes[2])
    _, rows, columns, depth = map(plan.hint, sizes)
    if result.strides[2] != 1 or (columns < _FEWEST_COLUMNS and rows * depth > _SMALL):
        return None
    operands = [result, left, right, *(bias or [result])]
    return (
        *[plan.buffers[x.buffer].view() for x in operands],
        *sizes,
        len(bias),
        *[number for x in operands for number in _layout(x)],
    )


def _is_float32_on_cpu(x: object) -> bool:
    return isinstance(x, View) and x.dtype is torch.float32 and x.device.type == "cpu"


def _as_batch(x: View) -> View:
    missing = 3 - x.rank
    return x.restrided((1,) * missing + x.sizes, (0,) * missing + x.strides)


def _layout(x: View) -> list[Index]:
    """A dim of size 1 is broadcast."""
    return [x.offset, *[0 if size == 1 else stride for size, stride in zip(x.sizes, x.strides)]]
