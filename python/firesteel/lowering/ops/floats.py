"""Ops on the parts of a float: its sign, its exponent, its digits and its special values."""

import functools
import math

import torch

from ...ir.dtypes import FLOATS
from ...ir.math import apply, copysign, isinf, isnan, maximum, minimum, where
from ...ir.plan import Argument, View
from ...ir.value import Value
from ..draft import Decline
from ..op import Family, Op
from ..pointwise import PointwiseLowering, pointwise

lowers = Family()
elementwise = functools.partial(pointwise, lowers)

# The integer of the same width, the number of fraction bits, and the exponent's bias.
_FORMATS = {torch.float32: (torch.int32, 23, 127), torch.float64: (torch.int64, 52, 1023)}

elementwise("copysign")(copysign)
elementwise("isnan", promotion="common")(isnan)


@elementwise("signbit", promotion="common")
def signbit(x: Value) -> Value:
    return (x.bits_as(_FORMATS[x.dtype][0]) if x.dtype in FLOATS else x) < 0


@elementwise("isinf", promotion="common")
def is_infinite(x: Value) -> Value:
    return isinf(x) if x.dtype in FLOATS else x != x


@elementwise("isposinf", promotion="common")
def is_positive_infinity(x: Value) -> Value:
    return x == math.inf if x.dtype in FLOATS else x != x


@elementwise("isneginf", promotion="common")
def is_negative_infinity(x: Value) -> Value:
    return x == -math.inf if x.dtype in FLOATS else x != x


@lowers("nan_to_num")
def nan_to_num(
    op: Op,
    x: View,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> View:
    if not x.dtype.is_floating_point:
        return op.copy(op.output(), x)
    loop, largest = op.loop(), torch.finfo(x.dtype).max
    value = loop.read(x)
    result = where(value == math.inf, largest if posinf is None else posinf, value)
    result = where(value == -math.inf, -largest if neginf is None else neginf, result)
    return loop.write(where(isnan(value), 0 if nan is None else nan, result))


@lowers("nextafter")
def nextafter(op: Op, x: View, toward: View) -> Argument:
    if op.output().dtype not in FLOATS:
        raise Decline  # The next float32 would round back to the narrow float that it came from.
    return PointwiseLowering(functools.partial(apply, "nextafter"))(op, x, toward)


@elementwise("fmax")
def fmax(a: Value, b: Value) -> Value:
    return where((a < b) | isnan(a), b, a)


@elementwise("fmin")
def fmin(a: Value, b: Value) -> Value:
    return where((b < a) | isnan(a), b, a)


def _rounding(name: str, x: Value) -> Value:
    return apply(name, x) if x.dtype in FLOATS else x


for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(f"{_name}.default")(functools.partial(_rounding, _name))


@elementwise("round.decimals")
def round_to_decimals(x: Value, decimals: int) -> Value:
    if decimals == 0:
        return _rounding("round", x)
    if x.dtype not in FLOATS or abs(decimals) > 308:
        raise Decline
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals > 0 else apply("round", x / scale) * scale


@elementwise("frac")
def frac(x: Value) -> Value:
    return x - apply("trunc", x)


@elementwise("frexp.Tensor")
def frexp(x: Value) -> tuple[Value, Value]:
    integer, digits, bias = _FORMATS[x.dtype]
    subnormal = abs(x) < torch.finfo(x.dtype).smallest_normal
    bits = where(subnormal, x * 2.0**digits, x).bits_as(integer)
    exponent = ((bits >> digits) & (2 * bias + 1)) - (bias - 1)
    mantissa = (bits - (exponent << digits)).bits_as(x.dtype)
    exponent = where(subnormal, exponent - digits, exponent)
    ordinary = (x != 0) & (abs(x) < math.inf)
    return where(ordinary, mantissa, x), where(ordinary, exponent, 0)


@lowers("ldexp.Tensor")
def ldexp(op: Op, x: View, exponent: View) -> View:
    loop, dtype = op.loop(), op.output().dtype
    value = loop.read(x, dtype)
    if exponent.dtype.is_floating_point or not x.dtype.is_floating_point:
        return loop.write(value * apply("exp2", loop.read(exponent, dtype)))
    if dtype is torch.float64:
        raise Decline
    # The power may be out of range where the product is not. In float64 both are exact.
    _, digits, bias = _FORMATS[torch.float64]
    count = minimum(maximum(loop.read(exponent, torch.int64), -300), 300)
    return loop.write(value.to(torch.float64) * ((count + bias) << digits).bits_as(torch.float64))
