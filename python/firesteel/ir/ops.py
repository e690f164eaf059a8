"""The scalar operations: each row is an op's type rule, its cost and its meaning.

All operands of an op have one type. Every op is total, so that it may run in a vector lane whose
result is thrown away. A target spells each row, and nothing else decides what a row means.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .dtypes import BOOL, FLOATS, INTEGERS, NUMBERS, Number, highest, lowest

ARITHMETIC, DIVISION, TRANSCENDENTAL = 1, 4, 12


class Op(NamedTuple):
    arity: int
    accepts: frozenset[torch.dtype]
    meaning: Callable[..., Tensor]
    cost: int = ARITHMETIC
    compares: bool = False  # The result is bool; otherwise it has the operands' type.


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).to(a.dtype)


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """Rounds toward zero. Dividing by zero gives zero, and the lowest value over -1 wraps."""
    by_minus_one = (b == -1) & b.dtype.is_signed
    quotient = torch.div(a, torch.where((b == 0) | by_minus_one, 1, b), rounding_mode="trunc")
    return torch.where(b == 0, 0, torch.where(by_minus_one, -a, quotient))


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """Has the sign of `a`. Among integers it is `a - quotient * b`, so `a` when `b` is zero."""
    return torch.fmod(a, b) if a.is_floating_point() else a - _quotient(a, b) * b


def _count(b: Tensor) -> Tensor:
    """Shifts take their count modulo the width."""
    return b & (8 * b.dtype.itemsize - 1)


def _unsigned_high_product(a: Tensor, b: Tensor) -> Tensor:
    return (((a.long() & 0xFFFFFFFF) * (b.long() & 0xFFFFFFFF)) >> 32).int()


UNARY_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_BINARY_FUNCTIONS = ("pow", "atan2", "hypot", "nextafter", "logaddexp")

OPS: dict[str, Op] = {
    "add": Op(2, NUMBERS, torch.add),
    "sub": Op(2, NUMBERS, torch.sub),
    "mul": Op(2, NUMBERS, torch.mul),
    "neg": Op(1, NUMBERS, torch.neg),
    "abs": Op(1, NUMBERS, torch.abs),
    # A NaN in either operand wins. Between zeros of different sign, either may.
    "minimum": Op(2, NUMBERS, torch.minimum),
    "maximum": Op(2, NUMBERS, torch.maximum),
    "quot": Op(2, INTEGERS, _quotient, TRANSCENDENTAL),
    "rem": Op(2, NUMBERS, _remainder, TRANSCENDENTAL),
    "bit_and": Op(2, INTEGERS | BOOL, torch.bitwise_and),
    "bit_or": Op(2, INTEGERS | BOOL, torch.bitwise_or),
    "bit_xor": Op(2, INTEGERS | BOOL, torch.bitwise_xor),
    "bit_not": Op(1, INTEGERS | BOOL, torch.bitwise_not),
    "shl": Op(2, INTEGERS, lambda a, b: a << _count(b)),
    "shr": Op(2, INTEGERS, lambda a, b: a >> _count(b)),
    "mulhi": Op(2, frozenset({torch.int32}), _unsigned_high_product, DIVISION),
    "eq": Op(2, NUMBERS | BOOL, torch.eq, compares=True),
    "ne": Op(2, NUMBERS | BOOL, torch.ne, compares=True),
    "lt": Op(2, NUMBERS | BOOL, torch.lt, compares=True),
    "le": Op(2, NUMBERS | BOOL, torch.le, compares=True),
    "div": Op(2, FLOATS, torch.div, DIVISION),
    "fma": Op(3, FLOATS, _fused_multiply_add),
    "sqrt": Op(1, FLOATS, torch.sqrt, DIVISION),
    "rsqrt": Op(1, FLOATS, torch.rsqrt, 2 * DIVISION),
    "floor": Op(1, FLOATS, torch.floor),
    "ceil": Op(1, FLOATS, torch.ceil),
    "trunc": Op(1, FLOATS, torch.trunc),
    "round": Op(1, FLOATS, torch.round),
    "copysign": Op(2, FLOATS, torch.copysign),
    **{name: Op(1, FLOATS, getattr(torch, name), TRANSCENDENTAL) for name in UNARY_FUNCTIONS},
    **{name: Op(2, FLOATS, getattr(torch, name), TRANSCENDENTAL) for name in _BINARY_FUNCTIONS},
}

# The ops that a reduction or a scan may combine with, and where each starts.
IDENTITIES: dict[str, Callable[[torch.dtype], Number]] = {
    "add": lambda dtype: 0,
    "mul": lambda dtype: 1,
    "minimum": highest,
    "maximum": lowest,
    "bit_and": lambda dtype: -1,
    "bit_or": lambda dtype: 0,
    "bit_xor": lambda dtype: 0,
    "logaddexp": lowest,
}
