"""Pointwise ops on complex numbers, in real arithmetic.

Each takes the steps that ATen's kernel takes, since those decide where an infinity becomes NaN. So
a real operand has an imaginary part of zero that is multiplied like any other.
"""

import math
from collections.abc import Callable

import torch

from .terms import Pair, RealTerm

aten = torch.ops.aten


def multiply(x: Pair, y: Pair) -> Pair:
    return Pair(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def add(x: Pair, y: Pair, alpha: Pair) -> Pair:
    scaled = multiply(y, alpha)
    return Pair(x.real + scaled.real, x.imag + scaled.imag)


def subtract(x: Pair, y: Pair, alpha: Pair) -> Pair:
    zero = alpha.real.constant(0)
    return add(x, y, Pair(zero - alpha.real, zero - alpha.imag))


def divide(x: Pair, y: Pair) -> Pair:
    """Divide by Smith's method, which does not square the divisor and so does not overflow."""
    (a, b), (c, d) = x, y
    is_wide, is_zero = abs(c) >= abs(d), c.equals(0) & d.equals(0)
    larger, smaller = is_wide.pick(c, d), is_wide.pick(d, c)
    ratio = smaller / larger
    scale = (larger + smaller * ratio).call(aten.reciprocal.default)
    real = is_wide.pick(a + b * ratio, a * ratio + b) * scale
    imag = is_wide.pick(b - a * ratio, b * ratio - a) * scale
    return Pair(is_zero.pick(a * math.inf, real), is_zero.pick(b * math.inf, imag))


def reciprocal(x: Pair) -> Pair:
    return divide(Pair(x.real.constant(1), x.real.constant(0)), x)


def magnitude(x: Pair) -> RealTerm:
    return x.real.call(aten.hypot.default, x.imag)


def direction(x: Pair) -> Pair:
    length = magnitude(x)
    is_zero = length.equals(0)
    return Pair(*(is_zero.pick(length, part / length) for part in x))


def exponential(x: Pair) -> Pair:
    """Raise e to `x`, with C99's values at infinities. A part may be finite where e^real is not."""
    is_large = x.real >= math.log(torch.finfo(x.real.dtype).max) - 1
    size = is_large.pick(x.real * 0.25, x.real).call(aten.exp.default)
    rest = is_large.pick(size, size.constant(1))
    real, imag = (
        x.imag.call(turn) * size * rest * rest * rest
        for turn in (aten.cos.default, aten.sin.default)
    )
    has_no_angle = ~(x.imag - x.imag).equals(0)
    vanishes = x.real.equals(-math.inf) & has_no_angle
    real = (vanishes | x.real.equals(math.inf) & has_no_angle).pick(size, real)
    return Pair(real, x.imag.equals(0).pick(x.imag, vanishes.pick(size, imag)))


def polar(length: Pair, angle: Pair) -> Pair:
    turns = aten.cos.default, aten.sin.default
    return Pair(*(length.real * angle.real.call(turn) for turn in turns))


def equal(x: Pair, y: Pair) -> RealTerm:
    return x.real.equals(y.real) & x.imag.equals(y.imag)


def choose(condition: RealTerm, x: Pair, y: Pair) -> Pair:
    return Pair(condition.pick(x.real, y.real), condition.pick(x.imag, y.imag))


Formula = Callable[..., Pair | RealTerm]

# Each is given all of its op's arguments, as pairs of one type.
FORMULAS: dict[object, Formula] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), add),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), subtract),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), lambda x, y, by: subtract(y, x, by)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), multiply),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), divide),
    **dict.fromkeys((aten.eq.Tensor, aten.eq.Scalar), equal),
    **dict.fromkeys((aten.ne.Tensor, aten.ne.Scalar), lambda x, y: ~equal(x, y)),
    aten.reciprocal.default: reciprocal,
    aten.neg.default: lambda x: Pair(-x.real, -x.imag),
    aten._conj_physical.default: lambda x: Pair(x.real, -x.imag),
    aten.abs.default: magnitude,
    aten.angle.default: lambda x: x.imag.call(aten.atan2.default, x.real),
    aten.sgn.default: direction,
    aten.exp.default: exponential,
    aten.polar.default: polar,
    aten.complex.default: lambda real, imag: Pair(real.real, imag.real),
}
