"""Layer norm and RMS norm, with their gradients."""

from collections.abc import Sequence

import torch

from ...ir.kernel import Index
from ...ir.math import rsqrt
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op
from ..shapes import require_broadcast, require_sizes
from .reductions import moments

lowers = Family()

Gradients = tuple[View | None, View | None, View | None]


def _trailing(x: View, shape: Sequence[Index]) -> range:
    return range(x.rank - len(shape), x.rank)


def _require_trailing(op: Op, x: View, shape: Sequence[Index], *parameters: View | None) -> None:
    if 0 in shape or len(shape) > x.rank or not x.dtype.is_floating_point:
        raise Decline
    require_sizes(op, x.sizes[x.rank - len(shape) :], shape)
    for parameter in parameters:
        if parameter is not None:
            require_sizes(op, parameter.sizes, shape)


def _require_saved(op: Op, x: View, grad_output: View, *statistics: View) -> None:
    require_sizes(op, grad_output.sizes, x.sizes)
    for statistic in statistics:
        if statistic.rank != x.rank:
            raise Decline
        require_broadcast(op, statistic.sizes, x.sizes)


@lowers("native_layer_norm")
def layer_norm(
    op: Op, x: View, shape: Sequence[Index], weight: View | None, bias: View | None, eps: float
) -> tuple[View, View, View]:
    _require_trailing(op, x, shape, weight, bias)
    loop = op.loop(x.sizes, inner=_trailing(x, shape))
    value = loop.read(x)
    mean, variance = moments(loop, value)
    scale = rsqrt(variance + eps)
    result = (value - mean) * scale
    result = result if weight is None else result * loop.read(weight, value.dtype)
    result = result if bias is None else result + loop.read(bias, value.dtype)
    return loop.write(result, 0), loop.write(mean, 1), loop.write(scale, 2)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    op: Op,
    grad_output: View,
    x: View,
    shape: Sequence[Index],
    mean: View,
    rstd: View,
    weight: View | None,
    bias: View | None,
    wanted: Sequence[bool],
) -> Gradients:
    _require_trailing(op, x, shape, weight, bias)
    _require_saved(op, x, grad_output, mean, rstd)

    def read(loop: Loop) -> tuple[Value, Value, Value]:
        value = loop.read(x)
        scale = loop.read(rstd, value.dtype)
        return loop.read(grad_output), (value - loop.read(mean, value.dtype)) * scale, scale

    grad_input = grad_weight = grad_bias = None
    if wanted[0]:
        loop = op.loop(x.sizes, inner=_trailing(x, shape))
        grad, normal, scale = read(loop)
        grad = grad if weight is None else grad * loop.read(weight, grad.dtype)
        grad_input = loop.write(
            (grad - loop.mean(grad) - normal * loop.mean(grad * normal)) * scale, 0
        )
    loop = op.loop(x.sizes, inner=range(x.rank - len(shape)))
    grad, normal, _ = read(loop)
    if wanted[1] and weight is not None:
        grad_weight = loop.write(loop.sum(grad * normal), 1)
    if wanted[2] and bias is not None:
        grad_bias = loop.write(loop.sum(grad), 2)
    return grad_input, grad_weight, grad_bias


@lowers("_fused_rms_norm")
def rms_norm(
    op: Op, x: View, shape: Sequence[Index], weight: View | None, eps: float | None
) -> tuple[View, View]:
    _require_trailing(op, x, shape, weight)
    loop = op.loop(x.sizes, inner=_trailing(x, shape))
    value = loop.read(x)
    scale = rsqrt(loop.mean(value * value) + (torch.finfo(value.dtype).eps if eps is None else eps))
    result = value * scale if weight is None else value * scale * loop.read(weight, value.dtype)
    return loop.write(result, 0), loop.write(scale, 1)


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    op: Op,
    grad_output: View,
    x: View,
    shape: Sequence[Index],
    rstd: View,
    weight: View | None,
    wanted: Sequence[bool],
) -> tuple[View | None, View | None]:
    _require_trailing(op, x, shape, weight)
    _require_saved(op, x, grad_output, rstd)

    def read(loop: Loop) -> tuple[Value, Value, Value]:
        value = loop.read(x)
        scale = loop.read(rstd, value.dtype)
        return loop.read(grad_output, value.dtype), value * scale, scale

    grad_input = grad_weight = None
    if wanted[0]:
        loop = op.loop(x.sizes, inner=_trailing(x, shape))
        grad, normal, scale = read(loop)
        grad = grad if weight is None else grad * loop.read(weight, grad.dtype)
        grad_input = loop.write((grad - normal * loop.mean(grad * normal)) * scale, 0)
    if wanted[1] and weight is not None:
        loop = op.loop(x.sizes, inner=range(x.rank - len(shape)))
        grad, normal, _ = read(loop)
        grad_weight = loop.write(loop.sum(grad * normal), 1)
    return grad_input, grad_weight
