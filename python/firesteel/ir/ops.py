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


class ScalarOp(NamedTuple):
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

OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(2, NUMBERS, torch.add),
    "sub": ScalarOp(2, NUMBERS, torch.sub),
    "mul": ScalarOp(2, NUMBERS, torch.mul),
    "neg": ScalarOp(1, NUMBERS, torch.neg),
    "abs": ScalarOp(1, NUMBERS, torch.abs),
    # A NaN in either operand wins. Between zeros of different sign, either may.
    "minimum": ScalarOp(2, NUMBERS, torch.minimum),
    "maximum": ScalarOp(2, NUMBERS, torch.maximum),
    "quot": ScalarOp(2, INTEGERS, _quotient, TRANSCENDENTAL),
    "rem": ScalarOp(2, NUMBERS, _remainder, TRANSCENDENTAL),
    "bit_and": ScalarOp(2, INTEGERS | BOOL, torch.bitwise_and),
    "bit_or": ScalarOp(2, INTEGERS | BOOL, torch.bitwise_or),
    "bit_xor": ScalarOp(2, INTEGERS | BOOL, torch.bitwise_xor),
    "bit_not": ScalarOp(1, INTEGERS | BOOL, torch.bitwise_not),
    "shl": ScalarOp(2, INTEGERS, lambda a, b: a << _count(b)),
    "shr": ScalarOp(2, INTEGERS, lambda a, b: a >> _count(b)),
    "mulhi": ScalarOp(2, frozenset({torch.int32}), _unsigned_high_product, DIVISION),
    "eq": ScalarOp(2, NUMBERS | BOOL, torch.eq, compares=True),
    "ne": ScalarOp(2, NUMBERS | BOOL, torch.ne, compares=True),
    "lt": ScalarOp(2, NUMBERS | BOOL, torch.lt, compares=True),
    "le": ScalarOp(2, NUMBERS | BOOL, torch.le, compares=True),
    "div": ScalarOp(2, FLOATS, torch.div, DIVISION),
    "fma": ScalarOp(3, FLOATS, _fused_multiply_add),
    "sqrt": ScalarOp(1, FLOATS, torch.sqrt, DIVISION),
    "rsqrt": ScalarOp(1, FLOATS, torch.rsqrt, 2 * DIVISION),
    "floor": ScalarOp(1, FLOATS, torch.floor),
    "ceil": ScalarOp(1, FLOATS, torch.ceil),
    "trunc": ScalarOp(1, FLOATS, torch.trunc),
    "round": ScalarOp(1, FLOATS, torch.round),
    "copysign": ScalarOp(2, FLOATS, torch.copysign),
    **{name: ScalarOp(1, FLOATS, getattr(torch, name), TRANSCENDENTAL) for name in UNARY_FUNCTIONS},
    **{
        name: ScalarOp(2, FLOATS, getattr(torch, name), TRANSCENDENTAL)
        for name in _BINARY_FUNCTIONS
    },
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
