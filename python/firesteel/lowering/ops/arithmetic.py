"""Arithmetic, comparisons, logic and selection."""

import functools
import operator

import torch

from ...ir.dtypes import FLOATS
from ...ir.math import fma, maximum, minimum, where
from ...ir.plan import View
from ...ir.value import Operand, Value
from ..draft import TensorOrScalar
from ..numbers import require_fit
from ..op import Family, Op
from ..pointwise import pointwise

lowers = Family()
elementwise = functools.partial(pointwise, lowers)


def _is_one(factor: Operand) -> bool:
    return (factor.constant if isinstance(factor, Value) else factor) == 1


@elementwise("add.Tensor", "add.Scalar", promotion="sum")
def add(a: Value, b: Value, alpha: Operand = 1) -> Value:
    if _is_one(alpha):
        return a + b
    return fma(b, alpha, a) if a.dtype in FLOATS else a + b * alpha


@elementwise("sub.Tensor", "sub.Scalar", promotion="sum")
def sub(a: Value, b: Value, alpha: Operand = 1) -> Value:
    return a - b if _is_one(alpha) else add(a, b, -alpha)


@elementwise("rsub.Tensor", "rsub.Scalar", promotion="sum")
def rsub(a: Value, b: Value, alpha: Operand = 1) -> Value:
    return sub(b, a, alpha)


elementwise("mul.Tensor", "mul.Scalar", promotion="product")(operator.mul)
elementwise("neg")(operator.neg)
elementwise("abs")(abs)
elementwise("maximum")(maximum)
elementwise("minimum")(minimum)


@elementwise("reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@elementwise("sign", "sgn")
def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@elementwise("heaviside")
def heaviside(x: Value, at_zero: Value) -> Value:
    return where(x == 0, at_zero, (x > 0).to(x.dtype))


@elementwise("clamp", "clamp_min")
def clamp(x: Value, low: "Operand | None" = None, high: "Operand | None" = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@elementwise("clamp_max")
def clamp_max(x: Value, high: Value) -> Value:
    return minimum(x, high)


@elementwise("prims::fma")
def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return fma(a, b, c) if a.dtype in FLOATS else a * b + c


@elementwise("addcmul")
def addcmul(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + (a if _is_one(value) else a * value) * b


@elementwise("addcdiv")
def addcdiv(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + (a if _is_one(value) else a * value) / b


@elementwise("lerp")
def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Interpolates from the nearer end, so that it is exact at both."""
    near_start = abs(weight) < 0.5
    return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    elementwise(f"{_name}.Tensor", f"{_name}.Scalar", promotion="common")(getattr(operator, _name))

for _name, _operator in {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}.items():
    _function = getattr(operator, _operator)
    elementwise(f"bitwise_{_name}", promotion="bits")(_function)
    elementwise(f"logical_{_name}", promotion="truth")(_function)


@lowers("where.self")
def select(op: Op, condition: View, chosen: TensorOrScalar, otherwise: TensorOrScalar) -> View:
    loop, dtype = op.loop(), op.output().dtype
    mask = loop.read(condition, torch.bool)
    return loop.write(where(mask, loop.read(chosen, dtype), loop.read(otherwise, dtype)))


@lowers("masked_fill")
def masked_fill(op: Op, x: View, mask: View, value: TensorOrScalar) -> View:
    require_fit(op, value, x.dtype)
    return select(op, mask, value, x)
