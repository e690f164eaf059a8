"""Exponential, trigonometric and special functions."""

import functools
import math

import torch

from ...ir.math import (
    apply,
    copysign,
    erf,
    exp,
    floor,
    isnan,
    log,
    log1p,
    maximum,
    polynomial,
    sin,
    sqrt,
    where,
)
from ...ir.ops import UNARY_FUNCTIONS
from ...ir.value import Value
from ..op import Family
from ..pointwise import pointwise

lowers = Family()
elementwise = functools.partial(pointwise, lowers)

# Each of these is the ATen op of the same name.
for _name in (*UNARY_FUNCTIONS, "sqrt", "rsqrt", "atan2", "hypot", "logaddexp"):
    elementwise(_name)(functools.partial(apply, _name))


@elementwise("deg2rad")
def to_radians(x: Value) -> Value:
    return x * (math.pi / 180)


@elementwise("rad2deg")
def to_degrees(x: Value) -> Value:
    return x * (180 / math.pi)


@elementwise("sinc")
def sinc(x: Value) -> Value:
    return where(x == 0, 1, sin(x * math.pi) / (x * math.pi))


@elementwise("logaddexp2")
def logaddexp2(a: Value, b: Value) -> Value:
    # The difference of equal infinities is NaN.
    gap = where(a == b, 0, abs(a - b))
    return maximum(a, b) + log1p(apply("exp2", -gap)) * (1 / math.log(2))


@elementwise("xlogy", promotion="rounded")
def xlogy(x: Value, y: Value) -> Value:
    return where((x == 0) & ~isnan(y), 0, x * log(y))


@elementwise("special_xlog1py", promotion="rounded")
def xlog1py(x: Value, y: Value) -> Value:
    return where((x == 0) & ~isnan(y), 0, x * log1p(y))


@elementwise("special_entr")
def entropy(x: Value) -> Value:
    return where(x < 0, -math.inf, where(x == 0, 0, -x * log(x)))


# `benches/math_accuracy.py --fit` derives these, lowest power first.
_ERFINV_NEAR = (
    *(1.50140941, 0.246640712, -0.00417769374, -0.00125369395, 0.000218596688),
    *(-4.40051645e-06, -3.52805228e-06, 3.44037971e-07, 2.84963484e-08),
)
_ERFINV_FAR = (
    *(2.83297682, 1.00167418, 0.00944069959, -0.00762264337, 0.00573145365),
    *(-0.00367382169, 0.00136201002, 0.00010161828, -0.000206755169),
)


def _erfinv_of_float32(x: Value) -> Value:
    """Multiplies by a polynomial in the logarithm of `1 - x²`, or near the ends in its root."""
    depth = -log((1 - x) * (1 + x))
    near, far = polynomial(depth - 2.5, _ERFINV_NEAR), polynomial(sqrt(depth) - 3, _ERFINV_FAR)
    return x * where(depth < 5, near, where(abs(x) == 1, math.inf, far))


@elementwise("erfinv")
def erfinv(x: Value) -> Value:
    """Inverts `erf`.

    Winitzki's closed form has three digits, and each step of Halley's method triples them.
    """
    if x.dtype is torch.float32:
        return _erfinv_of_float32(x)
    size = abs(x)
    depth = -log1p(-size * size)
    middle = 2 / (math.pi * 0.147) - depth / 2
    y = sqrt(depth / 0.147 / (sqrt(middle * middle + depth / 0.147) + middle))
    for _ in range(3):
        excess = where(size < 0.5, erf(y) - size, (1 - size) - apply("erfc", y))
        y = y - excess / (2 / math.sqrt(math.pi) * exp(-y * y) + y * excess)
    return copysign(where(size == 1, math.inf, y), x)


# The Bernoulli number B(2k) over 2k.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


@elementwise("digamma")
def digamma(x: Value) -> Value:
    """Reflects a negative argument, then steps up to where the asymptotic series is exact."""
    steps, terms = (4, 4) if x.dtype is torch.float32 else (10, 7)
    start = where(x < 0, 1 - x, x)
    far = start + steps
    inverse_square, series = 1 / (far * far), x.like(0)
    for coefficient in reversed(_DIGAMMA_SERIES[:terms]):
        series = (series + coefficient) * inverse_square
    result = log(far) - 0.5 / far - series
    for step in reversed(range(1, steps)):
        result = result - 1 / (start + step)
    result = result - 1 / start
    reflected = result - math.pi / apply("tan", math.pi * (x - apply("round", x)))
    return where(x < 0, where(x == floor(x), math.nan, reflected), result)
