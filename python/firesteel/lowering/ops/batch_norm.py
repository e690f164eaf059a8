"""Batch norm and its gradient. Instance norm arrives as batch norm of a reshaped input."""

from collections.abc import Sequence
from typing import Any

from ...ir.dtypes import compute_type
from ...ir.math import rsqrt, sqrt
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op
from ..shapes import require_sizes
from .norms import Gradients
from .reductions import moments

lowers = Family()


def _require_channels(op: Op, x: View, *tensors: View | None) -> None:
    if x.rank < 2 or not x.dtype.is_floating_point:
        raise Decline
    for tensor in tensors:
        if tensor is not None:
            require_sizes(op, tensor.sizes, x.sizes[1:2])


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
    running_mean: View | None,
    running_var: View | None,
    momentum: float,
    eps: float,
) -> tuple[View, View, View]:
    if running_mean is None or running_var is None:
        raise Decline
    _require_channels(op, x, weight, bias, running_mean, running_var)
    # A square root and a division for each channel, not for each element.
    channels = op.loop(x.sizes[1:2])
    dtype = compute_type(x.dtype)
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


def _batch_norm_training(
    op: Op,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    momentum: float,
    eps: float,
) -> tuple[View, ...]:
    """Returns the result, the batch's two statistics, and any new running ones last."""
    _require_channels(op, x, weight, bias, running_mean, running_var)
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
    places = (1, 2, -2, -1)
    return result, *[_store_per_channel(op, loop, s, at) for at, s in zip(places, statistics)]


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    op: Op,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View,
    running_var: View,
    training: bool,
    *settings: float,
) -> tuple[View, ...]:
    operands = (x, weight, bias, running_mean, running_var)
    if training:
        return _batch_norm_training(op, *operands, *settings)
    results = batch_norm_inference(op, *operands, *settings)
    return *results, op.copy(op.output(3), running_mean), op.copy(op.output(4), running_var)


@lowers("native_batch_norm")
def batch_norm_undeclared(
    op: Op,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    training: bool,
    *settings: float,
) -> tuple[View, ...]:
    """Lowers the batch norm whose schema hides that training writes the running statistics."""
    if not training:
        return batch_norm_inference(op, x, weight, bias, running_mean, running_var, *settings)
    if running_mean is not None or running_var is not None:
        raise Decline
    return _batch_norm_training(op, x, weight, bias, None, None, *settings)


@lowers("_batch_norm_with_update_functional")
def batch_norm_with_reserve(op: Op, *args: Any) -> tuple[View, ...]:
    """Lowers the batch norm that also returns room for cuDNN, which our backward ignores."""
    results = _batch_norm_training(op, *args)
    return *results[:3], op.output(3), *results[3:]


@lowers("_batch_norm_no_update")
def batch_norm_inference_with_reserve(op: Op, *args: Any) -> tuple[View, ...]:
    return *batch_norm_inference(op, *args), op.output(3)


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_averages(
    op: Op, x: View, weight: View | None, bias: View | None, *settings: Any
) -> tuple[View, ...]:
    return batch_norm_undeclared(op, x, weight, bias, None, None, *settings)


@lowers("native_batch_norm_backward", "batch_norm_backward")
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
    reserve: View | None = None,
) -> Gradients:
    statistics = (saved_mean, saved_inverse) if training else (running_mean, running_var)
    if None in statistics:
        raise Decline
    _require_channels(op, x, weight, *statistics)
    require_sizes(op, grad_output.sizes, x.sizes)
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
