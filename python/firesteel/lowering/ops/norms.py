"""Layer norm and batch norm, with their gradients."""

from collections.abc import Sequence
from typing import Any

from ...ir.math import rsqrt, sqrt
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op
from .reductions import moments

lowers = Family()

Gradients = tuple[View | None, View | None, View | None]


def _trailing(x: View, shape: Sequence[Any]) -> range:
    return range(x.rank - len(shape), x.rank)


@lowers("native_layer_norm")
def layer_norm(
    op: Op, x: View, shape: Sequence[Any], weight: View | None, bias: View | None, eps: float
) -> tuple[View, View, View]:
    if 0 in shape:
        raise Decline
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
    shape: Sequence[Any],
    mean: View,
    rstd: View,
    weight: View | None,
    bias: View | None,
    wanted: Sequence[bool],
) -> Gradients:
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


def _channel_rows(op: Op, x: View) -> Loop:
    if 0 in x.sizes:
        raise Decline
    return op.loop(x.sizes, inner=[0, *range(2, x.rank)])


def _per_channel(loop: Loop, tensor: View | None, like: Value, default: float = 0) -> Value:
    return like.like(default) if tensor is None else loop.read_along(tensor, 1).to(like.dtype)


def _store_per_channel(op: Op, loop: Loop, value: Value, position: int) -> View:
    loop.store(op.output(position), value, [loop.index[1]])
    return op.output(position)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    op: Op,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View,
    running_var: View,
    momentum: float,
    eps: float,
) -> tuple[View, View, View]:
    # A square root and a division for each channel, not for each element.
    channels = op.loop(x.sizes[1:2])
    dtype = channels.read(0, x.dtype).dtype
    inverse = 1 / sqrt(channels.read(running_var, dtype) + eps)
    mean = channels.read(running_mean, dtype)
    scale = inverse if weight is None else inverse * channels.read(weight, dtype)
    shift = (0 if bias is None else channels.read(bias, dtype)) - mean * scale
    scales, shifts = op.temporary(x.sizes[1:2], dtype), op.temporary(x.sizes[1:2], dtype)
    channels.store(scales, scale)
    channels.store(shifts, shift)
    statistics = channels.write(mean, 1), channels.write(inverse, 2)

    loop = op.loop(x.sizes)
    result = loop.read(x) * loop.read_along(scales, 1) + loop.read_along(shifts, 1)
    return loop.write(result, 0), *statistics


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    op: Op,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[View, ...]:
    if not training:
        raise Decline
    loop = _channel_rows(op, x)
    value = loop.read(x)
    mean, variance = moments(loop, value)
    inverse = rsqrt(variance + eps)
    scale = inverse * _per_channel(loop, weight, value, 1)
    result = loop.write((value - mean) * scale + _per_channel(loop, bias, value), 0)
    statistics = [mean, inverse]
    if running_mean is not None:
        count = value.like(loop.row_length)
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            statistics.append(momentum * new + (1 - momentum) * _per_channel(loop, running, value))
    return result, *[_store_per_channel(op, loop, s, at) for at, s in enumerate(statistics, 1)]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_averages(
    op: Op, x: View, weight: View | None, bias: View | None, *settings: Any
) -> tuple[View, ...]:
    return batch_norm(op, x, weight, bias, None, None, *settings)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    op: Op,
    grad_output: View,
    x: View,
    weight: View | None,
    running_mean: View | None,
    running_var: View | None,
    saved_mean: View | None,
    saved_inverse: View | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    loop = _channel_rows(op, x)
    value = loop.read(x)
    grad = loop.read(grad_output, value.dtype)
    deviation = value - _per_channel(loop, saved_mean if training else running_mean, value)
    if training:
        inverse = _per_channel(loop, saved_inverse, value)
    else:
        inverse = rsqrt(_per_channel(loop, running_var, value) + eps)
    grad_bias, projection = loop.sum(grad), loop.sum(grad * deviation)
    if training:
        count = loop.row_length
        grad = grad - grad_bias / count - deviation * (projection * inverse * inverse / count)
    grad_input = grad * (inverse * _per_channel(loop, weight, value, 1))
    return (
        loop.write(grad_input, 0) if wanted[0] else None,
        _store_per_channel(op, loop, projection * inverse, 1) if wanted[1] else None,
        _store_per_channel(op, loop, grad_bias, 2) if wanted[2] else None,
    )
