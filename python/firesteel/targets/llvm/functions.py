"""float32 functions as polynomials, inline in the vector loop.

`benches/math_accuracy.py` fits the coefficients (lowest power first) and measures the errors.
"""

import math
from collections.abc import Callable, Sequence

import torch

from ...ir.kernel import Instr
from ...ir.math import apply, copysign, fma, maximum, minimum, polynomial, where
from ...ir.value import Value

# fmt: off
# (exp(r) - 1) / r and (exp(r) - 1 - r) / r^2, within half of log(2).
_EXP = (0.999999702, 0.499991447, 0.166676491, 0.0418985635, 0.00828972459)
_EXPM1 = (0.49999997, 0.166665465, 0.0416674353, 0.00836627744, 0.00138707261)
# (2^r - 1) / r, within a half.
_EXP2M1 = (0.693147182, 0.240226492, 0.0555036739, 0.00961831026, 0.00133873837, 0.000153825342)
# (log(1 + f) - f) / f^2, where 1 + f is within a factor of sqrt(2) of 1.
_LOG = (-0.499999911, 0.333339483, -0.250017822, 0.199621335, -0.165700614, 0.14917165,
        -0.143101022, 0.0873971432)
# log2(erfc(x)) / x, from 0 to 4.
_ERF = (-1.62790704, -0.918444693, -0.148321569, 0.0278522093, -0.000265111361, -0.00182816689,
        0.000557353662, -5.97538274e-05)
# erfc(x) exp(x^2) / t, in powers of t = 2 / (2 + x), from 0 to 10.1.
_ERFC = (0.282065362, 0.282838911, 0.23880595, 0.22474511, -0.0958957896, 0.416567713, -0.664156377,
         0.42439279, -0.12127474, 0.0119110513)
# (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2, in powers of r^2, within a quarter of pi.
_SIN = (-0.166666538, 0.00833210163, -0.000195067958)
_COS = (-0.5, 0.0416666456, -0.00138872967, 2.44298644e-05)
# fmt: on

# Constants as sums of float32.
_LN2 = (0.693147182, -1.90465421e-09)
_HALF_PI = (1.57079637, -4.37113883e-08, -1.71512451e-15)
_LOG2E = 1 / math.log(2)
# Adding this rounds to a whole number, which is left in the low bits.
_ROUNDER = 1.5 * 2**23
# With this bias, the exponent at which results underflow gives the field 0, and so the factor 0.
# A product that underflows would be slow, and masked attention is full of exp(-inf).
_LOW_BIAS = 151
_LARGEST_ANGLE = 1e5  # Past this, three parts of pi are too few.


def _nearest(a: Value, b: Value | float, bias: int) -> tuple[Value, Value]:
    """Rounds `a * b`, and gives an int32 too whose low bits hold that plus `bias`."""
    shifted = fma(a, b, _ROUNDER + bias)
    return shifted - (_ROUNDER + bias), shifted.bits_as(torch.int32)


def _less_multiple(x: Value, count: Value, unit: Sequence[float]) -> Value:
    for part in unit:
        x = fma(count, -part, x)
    return x


def _power_of_two(field: Value) -> Value:
    return (field << 23).bits_as(torch.float32)


def _scaled(x: Value, field: Value) -> Value:
    """Computes `x * 2 ** (field - _LOW_BIAS)`, by two factors since one cannot span the range."""
    low = minimum(field, 0x4B400000 + _LOW_BIAS)  # The bits of `_ROUNDER`, and the bias.
    return x * _power_of_two(field - low + (254 - _LOW_BIAS)) * _power_of_two(low)


def exp(x: Value) -> Value:
    x = minimum(maximum(x, -104.6), 89.0)
    n, field = _nearest(x, _LOG2E, _LOW_BIAS)
    return _scaled(polynomial(_less_multiple(x, n, _LN2), (1, *_EXP)), field)


def exp_of_nonpositive(x: Value) -> Value:
    """Computes the same values as `exp` in fewer steps, for what softmax asks."""
    x = maximum(x, -104.6)
    n, field = _nearest(x, _LOG2E, _LOW_BIAS)
    lowered = [coefficient * 2.0 ** (127 - _LOW_BIAS) for coefficient in (1, *_EXP)]
    return polynomial(_less_multiple(x, n, _LN2), lowered) * _power_of_two(field)


def exp2(x: Value) -> Value:
    x = minimum(maximum(x, -151.0), 129.0)
    n, field = _nearest(x, 1.0, _LOW_BIAS)
    return _scaled(polynomial(x - n, (1, *_EXP2M1)), field)


def _reduced_expm1(r: Value) -> Value:
    return fma(r * r, polynomial(r, _EXPM1), r)


def expm1(x: Value) -> Value:
    clamped = minimum(maximum(x, -18.0), 89.0)
    n, field = _nearest(clamped, _LOG2E, 126)
    half = _power_of_two(field)  # Halved, since 2 ** 128 overflows before the result does.
    result = fma(_reduced_expm1(_less_multiple(clamped, n, _LN2)), half, half - 0.5)
    return where(abs(x) < 2.0**-30, x, result + result)


def tanh(x: Value) -> Value:
    size = minimum(abs(x), 9.5)
    twice = size + size
    n, field = _nearest(twice, _LOG2E, 127)
    scale = _power_of_two(field)
    # The second part of log(2) matters only where tanh is too flat to show it.
    grown = fma(_reduced_expm1(_less_multiple(twice, n, _LN2[:1])), scale, scale - 1)
    return _with_sign_of(grown / (grown + 2), x)


def erf(x: Value) -> Value:
    """Computes `1 - 2 ** log2(erfc(x))`, which is accurate near 0 and saturates at exactly 1."""
    size = minimum(abs(x), 4.0)
    slope = polynomial(size, _ERF)
    n, field = _nearest(size, slope, 127)
    r, scale = fma(size, slope, -n), _power_of_two(field)
    return copysign(fma(-(r * scale), polynomial(r, _EXP2M1), 1 - scale), x)


def erfc(x: Value) -> Value:
    size = minimum(abs(x), 10.1)
    t, square = 2 / (2 + size), size * size
    factor = t * polynomial(t, _ERFC)
    # What squaring rounds away would show in the exponential.
    tail = fma(factor, fma(-size, size, square), factor) * exp_of_nonpositive(-square)
    return where(x == 0, 1, where(x < 0, 2 - tail, tail))


def _with_sign_of(size: Value, x: Value) -> Value:
    """Computes `copysign`, for a `size` whose sign bit is clear."""
    sign = x.bits_as(torch.int32) & -(1 << 31)
    return (size.bits_as(torch.int32) | sign).bits_as(torch.float32)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """Computes `e` and `log(m)` with `x == m * 2 ** e`, for a finite positive `x`."""
    denormal = x < 2.0**-126
    bits = where(denormal, x * 2.0**23, x).bits_as(torch.int32)
    above = bits - 0x3F3504F3  # The bits of sqrt(1/2).
    f = (bits - (above & -(1 << 23))).bits_as(torch.float32) - 1
    exponent = (above >> 23).to(torch.float32) - where(denormal, x.like(23), 0)
    return exponent, fma(f * f, polynomial(f, _LOG), f)


def _or_special_log(x: Value, usual: Value) -> Value:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), usual, special)


def log(x: Value) -> Value:
    exponent, rest = _log_parts(x)
    return _or_special_log(x, fma(exponent, _LN2[0], fma(exponent, _LN2[1], rest)))


def log2(x: Value) -> Value:
    exponent, rest = _log_parts(x)
    return _or_special_log(x, fma(rest, _LOG2E, exponent))


def log1p(x: Value) -> Value:
    whole = x + 1
    exponent, rest = _log_parts(whole)
    lost = (x - (whole - 1)) / whole  # What the sum rounded away, times the slope of log.
    usual = fma(exponent, _LN2[0], rest + fma(exponent, _LN2[1], lost))
    return where(x == 0, x, _or_special_log(whole, usual))


def _circular(name: str, quarter_turns: int, x: Value) -> Value:
    """Computes the sine of `x` and some quarter turns.

    A sine and a cosine share all but the last steps.
    """
    n, count = _nearest(x, 2 / math.pi, 0)
    r = _less_multiple(x, n, _HALF_PI)
    square = r * r
    sine = fma(r * square, polynomial(square, _SIN), r)
    cosine = polynomial(square, (1, *_COS))
    quadrant = count + quarter_turns
    size = where((quadrant << 31) < 0, cosine, sine).bits_as(torch.int32)
    usual = (size ^ ((quadrant & 2) << 30)).bits_as(torch.float32)
    args = ((abs(x) > _LARGEST_ANGLE).position, usual.position, x.position)
    return Value(x.body, Instr("rescue", x.dtype, args, name))


def sin(x: Value) -> Value:
    return where(x == 0, x, _circular("sin", 0, x))


def cos(x: Value) -> Value:
    return _circular("cos", 1, x)


def logaddexp(a: Value, b: Value) -> Value:
    gap = where(a != b, abs(a - b), 0)  # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp_of_nonpositive(-gap))


def fmod(a: Value, b: Value) -> Value:
    """Computes it exactly, in either type. The quotient is right, or one too large."""
    size, unit = abs(a), abs(b)
    count = apply("trunc", size / unit)
    rest = fma(-count, unit, size)
    usual = copysign(where(rest < 0, rest + unit, rest), a)
    is_hard = ~((count < 1 / torch.finfo(a.dtype).eps) & (unit < math.inf))
    args = (is_hard.position, usual.position, a.position, b.position)
    return Value(a.body, Instr("rescue", a.dtype, args, "fmod"))


def nextafter(a: Value, b: Value) -> Value:
    """Steps the bits of a float32 or a float64."""
    bits = a.bits_as(torch.int32 if a.dtype is torch.float32 else torch.int64)
    stepped = (bits + where((a < b) ^ (a < 0), bits.like(1), -1)).bits_as(a.dtype)
    moved = where(a == 0, copysign(bits.like(1).bits_as(a.dtype), b), stepped)
    return where((a < b) | (b < a), moved, where(a == b, b, a + b))


FLOAT32: dict[str, Callable[[Value], Value]] = {
    function.__name__: function
    for function in (exp, exp2, expm1, tanh, erf, erfc, log, log2, log1p, sin, cos)
}
