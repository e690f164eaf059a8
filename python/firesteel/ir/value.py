"""Arithmetic that writes instructions: `x * 2 + 1` on a `Value` extends its body."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from .._core.index import Expr
from .body import Body
from .dtypes import NARROW_FLOATS, Number, compute_type, round_to_narrow
from .kernel import Instr, const, const_value
from .ops import OPS

Operand: TypeAlias = "Value | Number | Expr"


def _binary(op: str, swapped: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    if swapped:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


class Value:
    """One element. A Python number or an index beside a value takes that value's type."""

    __slots__ = ("body", "dtype", "position")

    def __init__(self, body: Body, instr: Instr) -> None:
        self.body = body
        self.position = body.add(instr)
        self.dtype = instr.dtype

    @classmethod
    def at(cls, body: Body, position: int) -> "Value":
        return cls(body, body.instrs[position])

    @property
    def constant(self) -> Number | None:
        instr = self.body.instrs[self.position]
        return const_value(instr) if instr.op == "const" else None

    def like(self, operand: Operand) -> "Value":
        return lift(self.body, operand, self.dtype)

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype is self.dtype:
            return self
        if dtype not in NARROW_FLOATS and (number := self.constant) is not None:
            return Value(self.body, const(number, dtype))
        instr = self.body.instrs[self.position]
        if dtype in NARROW_FLOATS and instr.op == "cast" and self.dtype is torch.float32:
            widened = Value.at(self.body, instr.args[0])
            if widened.dtype is dtype:
                return widened
        # As in eager, the narrow floats convert by way of float32.
        wide = self.to(torch.float32) if _needs_float32(self.dtype, dtype) else self
        return Value(self.body, Instr("cast", dtype, (wide.position,)))

    def rounded(self, dtype: torch.dtype) -> "Value":
        """Rounds it as if stored as `dtype` and loaded again, ready for arithmetic."""
        if dtype in NARROW_FLOATS and (number := self.constant) is not None:
            return Value(self.body, const(round_to_narrow(number, dtype), torch.float32))
        return self.to(dtype).to(compute_type(dtype))

    def bits_as(self, dtype: torch.dtype) -> "Value":
        return Value(self.body, Instr("bitcast", dtype, (self.position,)))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only when it runs: select with `where`")

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __invert__(self) -> "Value":
        return apply("bit_not", self)

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> "Value":  # type: ignore[override]
        return apply("ne", self, other)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __and__, __rand__ = _binary("bit_and"), _binary("bit_and", swapped=True)
    __or__, __ror__ = _binary("bit_or"), _binary("bit_or", swapped=True)
    __xor__, __rxor__ = _binary("bit_xor"), _binary("bit_xor", swapped=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", swapped=True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)


def _needs_float32(source: torch.dtype, target: torch.dtype) -> bool:
    narrow = source in NARROW_FLOATS or target in NARROW_FLOATS
    return narrow and torch.float32 not in (source, target)


def lift(body: Body, operand: Operand, dtype: torch.dtype) -> Value:
    """Makes a value of `dtype` from a number or an index. A value must have that type already."""
    if isinstance(operand, Value):
        if operand.dtype is not dtype:
            raise TypeError(f"expected a {dtype} value, not {operand.dtype}: cast it with `to`")
        return operand
    if isinstance(operand, Expr):
        return Value(body, Instr("index", torch.int64, (), operand)).to(dtype)
    return Value(body, const(operand, compute_type(dtype))).to(dtype)


def apply(op: str, *operands: Operand) -> Value:
    """Applies a row of `OPS`. At least one operand is a value."""
    row = OPS[op]
    first = next(operand for operand in operands if isinstance(operand, Value))
    if first.dtype not in row.accepts or len(operands) != row.arity:
        raise TypeError(f"{op} does not take {len(operands)} {first.dtype} operands")
    args = tuple([lift(first.body, operand, first.dtype).position for operand in operands])
    return Value(first.body, Instr(op, torch.bool if row.compares else first.dtype, args))


def where(mask: Value, chosen: Operand, otherwise: Operand) -> Value:
    """Chooses by a mask. At least one of the two choices is a value."""
    first = chosen if isinstance(chosen, Value) else otherwise
    if not isinstance(first, Value) or mask.dtype is not torch.bool:
        raise TypeError("where takes a bool mask and at least one value")
    a, b = first.like(chosen), first.like(otherwise)
    if (known := mask.constant) is not None:
        return a if known else b
    return Value(mask.body, Instr("where", a.dtype, (mask.position, a.position, b.position)))
