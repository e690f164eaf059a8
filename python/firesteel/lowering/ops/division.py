"""Rounded division, remainders, powers and shifts: where ATen and the hardware disagree."""

import functools
import operator
from collections.abc import Callable

import torch

from ...ir.dtypes import FLOATS, compute_type
from ...ir.kernel import Failure
from ...ir.math import apply, copysign, floor, rsqrt, sqrt, where
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline, TensorOrScalar
from ..numbers import is_number, read_factor
from ..op import Family, Op
from ..pointwise import PointwiseLowering, pointwise

lowers = Family()
elementwise = functools.partial(pointwise, lowers)

_ZERO_DIVISOR = Failure("RuntimeError", "ZeroDivisionError")


# From a dividend and a divisor to their quotient, as eager would take it.
_Over = Callable[[Value, Value], Value]


def _all_ones(a: Value) -> Value:
    """Returns what an NVIDIA GPU gives for `a / 0` and `a % 0`.

    It divides in 32 bits where they do.
    """
    ones = ~a.like(0)
    return where(a >> 32 == 0, 2**32 - 1, ones) if a.dtype is torch.int64 else ones


def _divide(
    op: Op,
    a: TensorOrScalar,
    b: TensorOrScalar,
    formula: Callable[[Value, Value], Value],
    is_remainder: bool = False,
    over_zero: Callable[[Value], Value] = _all_ones,
) -> View:
    loop, dtype = op.loop(), op.output().dtype
    dividend = loop.read(a, dtype).rounded(dtype)
    divisor = loop.read(b, dtype).rounded(dtype) if is_remainder else read_factor(loop, b, dtype)
    result = formula(dividend, divisor)
    if dtype.is_floating_point or divisor.constant:
        return loop.write(result)
    if op.device.type == "cuda":
        return loop.write(where(divisor == 0, over_zero(dividend), result))
    loop.check(divisor != 0, _ZERO_DIVISOR)
    return loop.write(result)


def _uses_reciprocal(op: Op, divisor: TensorOrScalar) -> bool:
    """Whether eager multiplies instead, as its CUDA kernels do where they divide by a number."""
    return op.device.type == "cuda" and is_number(divisor)


def _reciprocal(x: Value) -> Value:
    if not (known := x.constant):
        return 1 / x
    return x.like(1 / known)


def _over(op: Op, divisor: TensorOrScalar) -> _Over:
    return (lambda a, b: a * _reciprocal(b)) if _uses_reciprocal(op, divisor) else operator.truediv


def _truncated(dtype: torch.dtype, over: _Over, a: Value, b: Value) -> Value:
    """Divides, rounding toward zero.

    A float is first rounded to `dtype`, which may make it whole.
    """
    return apply("trunc", over(a, b).rounded(dtype)) if a.dtype in FLOATS else apply("quot", a, b)


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether rounding toward zero went the other way than rounding down."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _floored(over: _Over, a: Value, b: Value) -> Value:
    rest = apply("rem", a, b)
    if a.dtype not in FLOATS:
        return apply("quot", a, b) - _overshoots(rest, b).to(a.dtype)
    # As Python does: `a / b` may round up to a whole number that the true quotient is below.
    nearly = over(a - rest, b) - _overshoots(rest, b).to(a.dtype)
    whole = floor(nearly)
    whole = where(nearly - whole > 0.5, whole + 1, whole)
    return where(b == 0, a / b, where(nearly == 0, copysign(0, over(a, b)), whole))


def _modulo(a: Value, b: Value) -> Value:
    rest = apply("rem", a, b)
    return where(_overshoots(rest, b), rest + b, rest)


_true_division = PointwiseLowering(operator.truediv, "product")


@lowers("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def divide(op: Op, a: TensorOrScalar, b: TensorOrScalar, rounding_mode: str | None = None) -> View:
    dtype = op.output().dtype
    if rounding_mode == "floor":
        return floor_divide(op, a, b)
    if rounding_mode == "trunc":
        dtype = compute_type(dtype) if is_number(b) else dtype
        return _divide(op, a, b, functools.partial(_truncated, dtype, _over(op, b)))
    if not _uses_reciprocal(op, b) or op.node.target is torch.ops.aten._foreach_div.ScalarList:
        return _true_division(op, a, b)
    loop = op.loop()
    # Unlike the rounded forms, this one inverts the number before narrowing it.
    factor = _reciprocal(loop.read(b, torch.float64)).to(compute_type(dtype))
    return loop.write(loop.read(a, dtype) * factor)


@lowers("floor_divide")
def floor_divide(op: Op, a: TensorOrScalar, b: TensorOrScalar) -> View:
    formula = functools.partial(_floored, _over(op, b))
    return _divide(op, a, b, formula, over_zero=lambda a: _all_ones(a) - (a < 0).to(a.dtype))


@lowers("remainder")
def remainder(op: Op, a: TensorOrScalar, b: TensorOrScalar) -> View:
    return _divide(op, a, b, _modulo, is_remainder=True)


@lowers("fmod")
def fmod(op: Op, a: TensorOrScalar, b: TensorOrScalar) -> View:
    return _divide(op, a, b, functools.partial(apply, "rem"), is_remainder=True)


_SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@elementwise("pow.Tensor_Scalar", promotion="rounded")
def power_of_number(base: Value, exponent: Value) -> Value:
    known = exponent.constant
    if base.dtype not in FLOATS and (known is None or known < 0):
        raise Decline  # ATen raises for a negative one.
    return _SIMPLE_POWERS[known](base) if known in _SIMPLE_POWERS else power(base, exponent)


@elementwise("pow.Tensor_Tensor", "pow.Scalar", promotion="rounded")
def power(base: Value, exponent: Value) -> Value:
    if base.dtype in FLOATS:
        return apply("pow", base, exponent)
    # Past the type's width an even base has given zero, and an odd one has a period that divides
    # the rest of the exponent.
    known = exponent.constant
    bits = torch.iinfo(base.dtype).max.bit_length() if known is None else int(known).bit_length()
    result, square = base.like(1), base
    for bit in range(bits):
        if known is None:
            result = where((exponent >> bit) & 1 != 0, result * square, result)
        elif int(known) >> bit & 1:
            result = result * square
        square = square * square
    if not base.dtype.is_signed:
        return result
    unit = where(exponent & 1 != 0, base, 1)
    return where(exponent < 0, where(abs(base) == 1, unit, 0), result)


def _fits(x: Value, count: Value) -> Value:
    return (count >= 0) & (count < 8 * x.dtype.itemsize)


@elementwise("bitwise_left_shift", "__lshift__")
def shift_left(x: Value, count: Value) -> Value:
    return where(_fits(x, count), x << count, 0)


@elementwise("bitwise_right_shift", "__rshift__")
def shift_right(x: Value, count: Value) -> Value:
    shifted_out = x >> 8 * x.dtype.itemsize - 1 if x.dtype.is_signed else x.like(0)
    return where(_fits(x, count), x >> count, shifted_out)
