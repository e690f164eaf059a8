"""The element types that kernels handle. Tensors of any other type stay with ATen."""

import math
import struct

import torch

BOOL = frozenset({torch.bool})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
FLOATS = frozenset({torch.float32, torch.float64})
# These are loaded, stored, selected and cast. Arithmetic on them happens in float32.
NARROW_FLOATS = frozenset({torch.float16, torch.bfloat16})
NUMBERS = INTEGERS | FLOATS
STORABLE = BOOL | NUMBERS | NARROW_FLOATS

Number = bool | int | float


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def convert(number: Number, dtype: torch.dtype) -> Number:
    """Returns the value that a Python number has in a compute type: integers wrap, floats round."""
    if dtype is torch.bool:
        return bool(number)
    if dtype is torch.float64:
        return float(number)
    if dtype is torch.float32:
        try:
            return struct.unpack("f", struct.pack("f", number))[0]
        except OverflowError:
            return math.copysign(math.inf, number)
    low = torch.iinfo(dtype).min
    whole = int(number) if math.isfinite(number) else low
    return (whole - low) % (1 << 8 * dtype.itemsize) + low


def round_to_narrow(number: Number, dtype: torch.dtype) -> float:
    """Rounds to the nearest narrow float, and a tie to even. As in eager, by way of float32."""
    wide, limits = convert(number, torch.float32), torch.finfo(dtype)
    if not math.isfinite(wide):
        return wide
    _, exponent = math.frexp(max(abs(wide), limits.smallest_normal))
    step = math.ldexp(limits.eps, exponent - 1)
    size = round(abs(wide) / step) * step
    return math.copysign(size if size <= limits.max else math.inf, wide)


def lowest(dtype: torch.dtype) -> Number:
    if dtype is torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Number:
    if dtype is torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
