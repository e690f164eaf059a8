"""Affine quantization, per tensor and per channel. Each step rounds as the eager op's does."""

import torch

from ...ir.dtypes import compute_type
from ...ir.math import apply, maximum, minimum
from ...ir.plan import Argument, View
from ...ir.value import Value
from ..draft import Decline, TensorOrScalar
from ..loop import Loop
from ..op import Family, Op
from ..shapes import require_sizes

lowers = Family()


def _number(loop: Loop, given: TensorOrScalar, dtype: torch.dtype) -> Value:
    """Reads a setting, which may come as a tensor of one element."""
    if isinstance(given, View):
        if given.numel != 1:
            raise Decline
        given = given.restrided([], [])
    return loop.read(given, dtype)


def _check_range(x: View, low: TensorOrScalar, high: TensorOrScalar, dtype: torch.dtype) -> None:
    if compute_type(x.dtype) is not torch.float32 or dtype.is_floating_point:
        raise Decline
    limits = torch.iinfo(dtype)
    if (isinstance(low, int) and low < limits.min) or (isinstance(high, int) and high > limits.max):
        raise Decline


@lowers("quantized_decomposed::quantize_per_tensor")
def quantize(
    op: Op,
    x: View,
    scale: TensorOrScalar,
    zero_point: TensorOrScalar,
    low: TensorOrScalar,
    high: TensorOrScalar,
    dtype: torch.dtype,
) -> View:
    _check_range(x, low, high, dtype)
    loop = op.loop()
    inverse = (1 / _number(loop, scale, torch.float64)).to(torch.float32)
    zero, least, most = (_number(loop, n, torch.float32) for n in (zero_point, low, high))
    level = apply("round", loop.read(x) * inverse) + zero
    return loop.write(minimum(maximum(level, least), most))


@lowers("quantized_decomposed::dequantize_per_tensor")
def dequantize(
    op: Op,
    x: View,
    scale: TensorOrScalar,
    zero_point: TensorOrScalar,
    *unused: Argument,
    **options: Argument,
) -> View:
    dtype = op.output().dtype
    if not dtype.is_floating_point:
        raise Decline
    loop = op.loop()
    wide = compute_type(dtype)
    level = loop.read(x, dtype) - _number(loop, zero_point, wide).rounded(dtype)
    return loop.write(level.rounded(dtype) * _number(loop, scale, wide))


def _channel_loop(op: Op, x: View, axis: int, *settings: View | None) -> Loop:
    for setting in settings:
        if setting is not None:
            require_sizes(op, setting.sizes, [x.sizes[axis]])
    return op.loop()


@lowers("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(
    op: Op, x: View, scales: View, zeros: View, axis: int, low: int, high: int, dtype: torch.dtype
) -> View:
    _check_range(x, low, high, dtype)
    if not scales.dtype.is_floating_point:
        raise Decline
    loop = _channel_loop(op, x, axis, scales, zeros)
    product = torch.promote_types(torch.float32, scales.dtype)
    total = torch.promote_types(product, zeros.dtype)
    inverse = (1 / loop.read_along(scales, axis)).rounded(scales.dtype).to(product)
    level = apply("round", loop.read(x, product) * inverse).to(total)
    return loop.write(minimum(maximum(level + loop.read_along(zeros, axis).to(total), low), high))


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    op: Op,
    x: View,
    scales: View,
    zeros: View | None,
    axis: int,
    *unused: Argument,
    **options: Argument,
) -> View:
    loop = _channel_loop(op, x, axis, scales, zeros)
    level, dtype = loop.read(x), x.dtype
    for combine, setting in (("sub", zeros), ("mul", scales)):
        if setting is not None:
            dtype = torch.promote_types(dtype, setting.dtype)
            operands = (level, loop.read_along(setting, axis))
            level = apply(combine, *[value.rounded(dtype) for value in operands]).rounded(dtype)
    return loop.write(level)
