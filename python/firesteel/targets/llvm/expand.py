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
from ...ir.value import Value, apply, where
from . import narrow
from .functions import FLOAT32, exp_of_nonpositive, fmod, logaddexp, nextafter
from .indices import fits_32_bits
from .isa import Cpu
from .products import is_fusing_product

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_OF_TWO = {
    ("rem", torch.float32): fmod,
    ("rem", torch.float64): fmod,
    ("nextafter", torch.float32): nextafter,
    ("nextafter", torch.float64): nextafter,
    ("logaddexp", torch.float32): logaddexp,
}


def expanded(kernel: Kernel, cpu: Cpu) -> Kernel:
    expander = _Expander(kernel, cpu)
    expander.body.splice(kernel.body, emit=expander.emit)
    return dataclasses.replace(kernel, body=pruned(expander.body.instrs))


class _Expander:
    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        self.cpu, self.has_rows = cpu, bool(kernel.inner)
        self.body = Body()
        self.plain: set[int] = set()  # See `narrow.has_plain_nans`.
        # Each narrow float that has a float32 twin at hand, and for a bfloat16 the reverse.
        self.twins: dict[int, Value] = {}

    def emit(self, instr: Instr) -> int:
        if instr.op in ("reduce", "scan") and not self.has_rows:
            start = IDENTITIES[instr.attr](instr.dtype)
            return apply(instr.attr, Value.at(self.body, instr.args[0]), start).position
        value = self._rewritten(instr)
        position = self.body.add(instr) if value is None else value.position
        source = self.body.instrs[instr.args[0]].dtype if instr.args else None
        operands_are = self.cpu.has_fma and self.plain.issuperset(instr.args)
        if narrow.has_plain_nans(instr, operands_are, source):
            self.plain.add(position)
        return position

    def _rewritten(self, instr: Instr) -> Value | None:
        body, (op, dtype, args, attr) = self.body, instr
        if dtype is torch.float32 and op in FLOAT32 and self.cpu.has_fma:
            shorter = op == "exp" and _is_less_its_maximum(body, args[0])
            return (exp_of_nonpositive if shorter else FLOAT32[op])(Value.at(body, args[0]))
        if self.cpu.has_fma and (function := _OF_TWO.get((op, dtype))):
            return function(*[Value.at(body, arg) for arg in args])
        if not self.cpu.has_fma and is_fusing_product(body.instrs, instr):
            return Value.at(body, args[0]) * Value.at(body, args[1])
        if op == "index" and fits_32_bits(attr):
            return Value(body, Instr("index", torch.int32, (), attr)).to(dtype)
        if op in _COMPARISONS and body.instrs[args[0]].dtype is torch.int64:
            a, b = (_as_int32(Value.at(body, arg)) for arg in args)
            if a is not None and b is not None:
                return Value(body, Instr(op, dtype, (a.position, b.position)))
        if op == "where" and dtype is torch.bfloat16 and not self.twins.keys().isdisjoint(args):
            mask, *choices = (Value.at(body, arg) for arg in args)
            wide = where(mask, *[self._cast(choice, torch.float32) for choice in choices])
            return self._paired(Value(body, instr), wide)
        return self._cast(Value.at(body, args[0]), dtype) if op == "cast" else None

    def _cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype is dtype:
            return x
        if x.dtype is torch.int64 and (small := _as_int32(x)) is not None:
            x = small
        if x.position in self.twins and x.dtype in NARROW_FLOATS:
            x = self.twins[x.position]
        elif x.dtype in NARROW_FLOATS:
            wide = narrow.widened(x, self.cpu)
            if x.dtype is torch.bfloat16:
                self._paired(x, wide)
            x = wide
        if dtype not in NARROW_FLOATS:
            return x.to(dtype)
        x = x.to(torch.float32)
        if _is_byte(x):
            # Both narrow floats hold it, so a quantised weight need not be rounded.
            high = (x.bits_as(torch.int32) >> 16).to(torch.int16)
            short = high.bits_as(dtype) if dtype is torch.bfloat16 else narrow.float16(x, self.cpu)
            self.twins[short.position] = x
            return short
        if dtype is torch.float16:
            return narrow.float16(x, self.cpu)
        if x.position in self.twins:
            return self.twins[x.position]
        bits = narrow.bfloat16_bits(x, x.position in self.plain)
        rounded = (bits >> 16).to(torch.int16).bits_as(dtype)
        return self._paired(rounded, (bits & -(1 << 16)).bits_as(torch.float32))

    def _paired(self, short: Value, wide: Value) -> Value:
        self.twins[short.position], self.twins[wide.position] = wide, short
        return short


def _is_less_its_maximum(body: Body, at: int) -> bool:
    op, dtype, args, _ = body.instrs[at]
    return op == "sub" and body.instrs[args[1]] == Instr("reduce", dtype, args[:1], "maximum")


def _is_byte(x: Value) -> bool:
    """Whether it was converted from a type of 8 bits."""
    instr = x.body.instrs[x.position]
    return instr.op == "cast" and x.body.instrs[instr.args[0]].dtype.itemsize == 1


def _as_int32(x: Value) -> Value | None:
    """Narrows an int64 that is known to fit.

    Twice as many go in a vector, and more operations exist.
    """
    instr = x.body.instrs[x.position]
    if instr.op == "const" and fits_32_bits(instr.attr):
        return Value(x.body, const(instr.attr, torch.int32))
    if instr.op == "cast" and x.body.instrs[instr.args[0]].dtype is torch.int32:
        return Value.at(x.body, instr.args[0])
    return None
