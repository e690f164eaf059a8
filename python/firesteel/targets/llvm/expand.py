"""Rewrites a kernel into the instructions that this target spells directly.

Two forms arise that the IR does not have: an `index` of type int32, and
`rescue(hard, usual, *args)`, which calls the library function `attr` in the lanes that are hard.
"""

import dataclasses

import torch

from ...ir.body import Body, pruned
from ...ir.dtypes import NARROW_FLOATS
from ...ir.kernel import Instr, Kernel, const
from ...ir.ops import IDENTITIES
from ...ir.value import Value, apply
from . import narrow
from .functions import FLOAT32, exp_of_nonpositive
from .indices import fits_32_bits
from .isa import Cpu

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


def expanded(kernel: Kernel, cpu: Cpu) -> Kernel:
    body = Body()

    def emit(instr: Instr) -> int:
        if instr.op in ("reduce", "scan") and not kernel.inner:
            start = IDENTITIES[instr.attr](instr.dtype)
            return apply(instr.attr, Value.at(body, instr.args[0]), start).position
        value = _rewritten(body, instr, cpu)
        return body.add(instr) if value is None else value.position

    body.splice(kernel.body, emit=emit)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


def _rewritten(body: Body, instr: Instr, cpu: Cpu) -> Value | None:
    op, dtype, args, attr = instr
    if dtype is torch.float32 and op in FLOAT32 and cpu.has_fma:
        shorter = op == "exp" and _is_less_its_maximum(body, args[0])
        return (exp_of_nonpositive if shorter else FLOAT32[op])(Value.at(body, args[0]))
    if op == "index" and fits_32_bits(attr):
        return Value(body, Instr("index", torch.int32, (), attr)).to(dtype)
    if op in _COMPARISONS and body.instrs[args[0]].dtype is torch.int64:
        a, b = (_as_int32(Value.at(body, arg)) for arg in args)
        if a is not None and b is not None:
            return Value(body, Instr(op, dtype, (a.position, b.position)))
    if op == "cast":
        return _cast(Value.at(body, args[0]), dtype, cpu)
    return None


def _is_less_its_maximum(body: Body, at: int) -> bool:
    op, dtype, args, _ = body.instrs[at]
    return op == "sub" and body.instrs[args[1]] == Instr("reduce", dtype, args[:1], "maximum")


def _as_int32(x: Value) -> Value | None:
    """An int64 that is known to fit. Twice as many go in a vector, and more operations exist."""
    instr = x.body.instrs[x.position]
    if instr.op == "const" and fits_32_bits(instr.attr):
        return Value(x.body, const(instr.attr, torch.int32))
    if instr.op == "cast" and x.body.instrs[instr.args[0]].dtype is torch.int32:
        return Value.at(x.body, instr.args[0])
    return None


def _cast(x: Value, dtype: torch.dtype, cpu: Cpu) -> Value:
    if x.dtype is dtype:
        return x
    if x.dtype is torch.int64 and (small := _as_int32(x)) is not None:
        x = small
    if x.dtype in NARROW_FLOATS:
        x = narrow.widened(x, cpu)
    if dtype in NARROW_FLOATS:
        return narrow.narrowed(x.to(torch.float32), dtype, cpu)
    return x.to(dtype)
