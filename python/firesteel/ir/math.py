"""The rows of `OPS` that formulas use most, as functions of values."""

from collections.abc import Sequence
from functools import partial

from .value import Value, apply, where

__all__ = ["apply", "where"]

minimum = partial(apply, "minimum")
maximum = partial(apply, "maximum")
fma = partial(apply, "fma")
sqrt = partial(apply, "sqrt")
rsqrt = partial(apply, "rsqrt")
floor = partial(apply, "floor")
copysign = partial(apply, "copysign")
exp = partial(apply, "exp")
expm1 = partial(apply, "expm1")
log = partial(apply, "log")
log1p = partial(apply, "log1p")
tanh = partial(apply, "tanh")
erf = partial(apply, "erf")
sin = partial(apply, "sin")
cos = partial(apply, "cos")


def isnan(x: Value) -> Value:
    return x != x


def isinf(x: Value) -> Value:
    return abs(x) == float("inf")


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Takes the lowest power's coefficient first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total
