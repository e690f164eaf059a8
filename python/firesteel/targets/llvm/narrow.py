"""Casts between float32 and the 16-bit floats, in integer operations where the CPU has none."""

import torch

from ...ir.math import copysign, isnan, where
from ...ir.value import Value
from .isa import Cpu

_REBIAS = (127 - 15) << 23  # Between the exponent fields of float32 and float16.


def widened(x: Value, cpu: Cpu) -> Value:
    if x.dtype is torch.float16 and cpu.converts_half:
        return x.to(torch.float32)
    bits = x.bits_as(torch.int16).to(torch.int32)
    if x.dtype is torch.bfloat16:
        return (bits << 16).bits_as(torch.float32)
    size = bits & 0x7FFF
    normal = ((size << 13) + where(size >= 0x7C00, size.like(2 * _REBIAS), _REBIAS)).bits_as(
        torch.float32
    )
    magnitude = where(size < 0x400, size.to(torch.float32) * 2.0**-24, normal)
    return copysign(magnitude, bits.bits_as(torch.float32))


def narrowed(x: Value, dtype: torch.dtype, cpu: Cpu) -> Value:
    """Rounds to the nearest, and a tie to even."""
    if dtype is torch.float16 and cpu.converts_half:
        return x.to(dtype)
    bits = x.bits_as(torch.int32)
    if dtype is torch.bfloat16:
        rounded = where(isnan(x), 0x7FC00000, _rounded_up(bits, 16)) >> 16
        return rounded.to(torch.int16).bits_as(dtype)
    size = abs(x)
    normal = _rounded_up(size.bits_as(torch.int32) - _REBIAS, 13) >> 13
    # Beside a half, the last place of a float32 is that of a denormal float16.
    denormal = (size + 0.5).bits_as(torch.int32) - 0x3F000000
    finite = where(size < 2.0**-14, denormal, normal)
    magnitude = where(size < 65536.0, finite, where(isnan(x), bits.like(0x7E00), 0x7C00))
    return (magnitude | ((bits >> 16) & 0x8000)).to(torch.int16).bits_as(dtype)


def _rounded_up(bits: Value, dropped: int) -> Value:
    """So that dropping the low bits rounds."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)
