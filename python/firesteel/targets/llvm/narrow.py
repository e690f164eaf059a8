"""Casts between float32 and the 16-bit floats, in integer operations where the CPU has none."""

import torch

from ...ir.kernel import Instr
from ...ir.math import copysign, isnan, where
from ...ir.value import Value
from .isa import Cpu

_REBIAS = (127 - 15) << 23  # Between the exponent fields of float32 and float16.
_PASS_NANS_ON = frozenset(
    {"const", "where", "reduce", "add", "sub", "mul", "fma", "div", "neg", "abs", "sqrt", "rsqrt"}
    | {"exp", "tanh", "erf"}  # As polynomials.
)


def widened(x: Value, cpu: Cpu) -> Value:
    if x.dtype is torch.float16 and cpu.converts_half:
        return x.to(torch.float32)
    bits = x.bits_as(torch.int16).to(torch.int32)
    if x.dtype is torch.bfloat16:
        return (bits << 16).bits_as(torch.float32)
    size = bits & 0x7FFF
    rebias = where(size >= 0x7C00, size.like(2 * _REBIAS), _REBIAS)
    normal = ((size << 13) + rebias).bits_as(torch.float32)
    magnitude = where(size < 0x400, size.to(torch.float32) * 2.0**-24, normal)
    return copysign(magnitude, bits.bits_as(torch.float32))


def bfloat16_bits(x: Value, is_nan_plain: bool) -> Value:
    """Returns an int32 whose high half is `x` rounded: to the nearest, and a tie to even."""
    rounded = _rounded_up(x.bits_as(torch.int32), 16)
    return rounded if is_nan_plain else where(isnan(x), 0x7FC00000, rounded)


def has_plain_nans(instr: Instr, operands_have: bool, source: torch.dtype | None) -> bool:
    """Whether the low half of every NaN that it gives is zero, so that rounding keeps it a NaN.

    Arithmetic passes on the bits of an operand's NaN, or makes the CPU's own, which is plain.
    """
    if instr.op == "cast":
        return source is not None and (source is torch.bfloat16 or not source.is_floating_point)
    if instr.op == "reduce" and instr.attr != "add":
        return instr.attr in ("minimum", "maximum")
    return not instr.dtype.is_floating_point or (instr.op in _PASS_NANS_ON and operands_have)


def float16(x: Value, cpu: Cpu) -> Value:
    """Rounds to the nearest, and a tie to even."""
    if cpu.converts_half:
        return x.to(torch.float16)
    bits = x.bits_as(torch.int32)
    size = abs(x)
    normal = _rounded_up(size.bits_as(torch.int32) - _REBIAS, 13) >> 13
    # Beside a half, the last place of a float32 is that of a denormal float16.
    denormal = (size + 0.5).bits_as(torch.int32) - 0x3F000000
    finite = where(size < 2.0**-14, denormal, normal)
    magnitude = where(size < 65536.0, finite, where(isnan(x), bits.like(0x7E00), 0x7C00))
    return (magnitude | ((bits >> 16) & 0x8000)).to(torch.int16).bits_as(torch.float16)


def _rounded_up(bits: Value, dropped: int) -> Value:
    """Adds to the bits, so that dropping the low ones rounds."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)
