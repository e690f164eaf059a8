"""Conversions to and from float8. Kernels see its bytes, so no target needs to know the types."""

import functools
from typing import NamedTuple

import torch

from ..._compat.gpu.cuda import real_tensors
from ...ir.math import where
from ...ir.plan import Argument, Ref, View
from ...ir.value import Value
from ..draft import Decline, is_plain
from ..op import Family, Op

lowers = Family()

_VIEW = torch.ops.aten.view.dtype
_WIDER = (torch.float32, torch.float16, torch.bfloat16)
_INFINITY, _NAN = 0x7F80_0000, 0x7FC0_0000


class _Format(NamedTuple):
    fraction: int  # Bits.
    bias: int
    largest: int  # The code of the largest finite value.


_FORMATS = {torch.float8_e4m3fn: _Format(3, 7, 0x7E), torch.float8_e5m2: _Format(2, 15, 0x7B)}


@lowers("_to_copy", "prims::convert_element_type")
def convert(op: Op, source: View | Ref, *args: Argument, **kwargs: Argument) -> Argument:
    given, result = op.node.all_input_nodes[0].meta["val"], op.example
    if given.device != result.device or kwargs.get("pin_memory"):
        raise Decline
    if isinstance(source, View) and source.dtype in _WIDER and result.dtype in _FORMATS:
        part = op.part(op.target, result.view(torch.uint8))
        loop = part.loop()
        codes = loop.write(_encoded(loop.read(source), result.dtype))
        part.flush()
        return op.call("glue", _VIEW, codes, result.dtype)
    if isinstance(source, Ref) and given.dtype in _FORMATS and result.dtype in _WIDER:
        if given.layout is not torch.strided or not is_plain(as_bytes := given.view(torch.uint8)):
            raise Decline
        codes = op.part(_VIEW, as_bytes).call("glue", _VIEW, source, torch.uint8)
        loop = op.loop()
        return loop.write(_decoded(loop.read(codes).to(torch.int32), given.dtype))
    raise Decline


def _encoded(x: Value, dtype: torch.dtype) -> Value:
    """Rounds to nearest, and to even in a tie."""
    fraction, bias, largest = _FORMATS[dtype]
    dropped = 23 - fraction
    bits = x.bits_as(torch.int32)
    size = bits & 0x7FFF_FFFF
    rebiased = size - ((127 - bias) << 23)
    normal = (rebiased + ((1 << dropped - 1) - 1) + ((size >> dropped) & 1)) >> dropped
    # Adding this leaves a subnormal's code in the lowest bits, rounded by the hardware.
    exponent = 128 - bias + dropped
    subnormal = (abs(x) + 2.0 ** (exponent - 127)).bits_as(torch.int32) - (exponent << 23)
    code = where(rebiased < 1 << 23, subnormal, normal)
    too_large, infinite, nan = _special_codes(dtype)
    code = where(code > largest, too_large, code)
    code = where(size > _INFINITY, nan, where(size < _INFINITY, code, infinite))
    return (code | ((bits >> 24) & 0x80)).to(torch.uint8)


@functools.cache
def _special_codes(dtype: torch.dtype) -> list[int]:
    """Asks torch for the codes of special values: some versions saturate where others give NaN."""
    with real_tensors():
        values = torch.tensor([1e30, torch.inf, torch.nan], dtype=torch.float32, device="cpu")
        return values.to(dtype).view(torch.uint8).tolist()


def _decoded(code: Value, dtype: torch.dtype) -> Value:
    fraction, bias, largest = _FORMATS[dtype]
    size = code & 0x7F
    subnormal = (size.to(torch.float32) * 2.0 ** (1 - bias - fraction)).bits_as(torch.int32)
    bits = where(size < 1 << fraction, subnormal, (size << 23 - fraction) + ((127 - bias) << 23))
    if dtype is torch.float8_e5m2:
        bits = where(size > largest, _INFINITY, bits)
        largest += 1
    return (where(size > largest, _NAN, bits) | ((code & 0x80) << 24)).bits_as(torch.float32)
