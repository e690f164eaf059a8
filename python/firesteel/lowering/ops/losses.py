"""Losses that compare two tensors element by element, and their gradients."""

from collections.abc import Sequence

from ...ir.kernel import Failure, Index
from ...ir.math import exp, log, log1p, maximum, where
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op
from ..shapes import broadcast_sizes, require_broadcast, require_sizes
from .activations import log_sigmoid

lowers = Family()

_NONE, _MEAN, _SUM = range(3)


def _compare(op: Op, x: View, target: View, reduction: int) -> tuple[Loop, Value, Value]:
    dtype = op.output().dtype
    if not dtype.is_floating_point:
        raise Decline
    sizes = broadcast_sizes(op, x.sizes, target.sizes)
    loop = op.loop(sizes, inner=() if reduction == _NONE else range(len(sizes)))
    return loop, loop.read(x, dtype), loop.read(target, dtype)


def _write_loss(loop: Loop, loss: Value, reduction: int) -> View:
    if reduction != _NONE:
        loss = loop.mean(loss) if reduction == _MEAN else loop.sum(loss)
    return loop.write(loss)


def _compare_backward(
    op: Op, grad: View, x: View, target: View, reduction: int
) -> tuple[Loop, Value, Value, Value]:
    """Compare as forward does, and also give the gradient of each element's loss."""
    _require_within(op, op.output().sizes, grad, x, target)
    loop, value, wanted = _compare_at_result(op, x, target)
    share = loop.read(grad, op.output().dtype)
    return loop, value, wanted, share * (1 / share.like(x.numel)) if reduction == _MEAN else share


def _compare_at_result(op: Op, x: View, target: View) -> tuple[Loop, Value, Value]:
    loop, dtype = op.loop(), op.output().dtype
    return loop, loop.read(x, dtype), loop.read(target, dtype)


def _require_within(op: Op, sizes: Sequence[Index], *tensors: View | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            require_broadcast(op, tensor.sizes, sizes)


@lowers("mse_loss")
def squared_error(op: Op, x: View, target: View, reduction: int = _MEAN) -> View:
    loop, value, wanted = _compare(op, x, target, reduction)
    return _write_loss(loop, (value - wanted) * (value - wanted), reduction)


@lowers("mse_loss_backward")
def squared_error_backward(op: Op, grad: View, x: View, target: View, reduction: int) -> View:
    loop, value, wanted, share = _compare_backward(op, grad, x, target, reduction)
    return loop.write(2 * (value - wanted) * share)


@lowers("smooth_l1_loss")
def smooth_l1(op: Op, x: View, target: View, reduction: int = _MEAN, beta: float = 1.0) -> View:
    if beta < 0:
        raise Decline
    loop, value, wanted = _compare(op, x, target, reduction)
    error = abs(value - wanted)
    loss = where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)
    return _write_loss(loop, loss, reduction)


@lowers("smooth_l1_loss_backward")
def smooth_l1_backward(
    op: Op, grad: View, x: View, target: View, reduction: int, beta: float
) -> View:
    loop, value, wanted, share = _compare_backward(op, grad, x, target, reduction)
    error = value - wanted
    return loop.write(where(error <= -beta, -1, where(error >= beta, 1, error / beta)) * share)


@lowers("huber_loss")
def huber(op: Op, x: View, target: View, reduction: int = _MEAN, delta: float = 1.0) -> View:
    if delta <= 0:
        raise Decline
    loop, value, wanted = _compare(op, x, target, reduction)
    error = abs(value - wanted)
    loss = where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))
    return _write_loss(loop, loss, reduction)


@lowers("huber_loss_backward")
def huber_backward(op: Op, grad: View, x: View, target: View, reduction: int, delta: float) -> View:
    loop, value, wanted, share = _compare_backward(op, grad, x, target, reduction)
    error = value - wanted
    return loop.write(where(error < -delta, -delta, where(error > delta, delta, error)) * share)


@lowers("soft_margin_loss")
def soft_margin(op: Op, x: View, target: View, reduction: int = _MEAN) -> View:
    loop, value, wanted = _compare(op, x, target, reduction)
    return _write_loss(loop, log1p(exp(-value * wanted).rounded(x.dtype)), reduction)


@lowers("soft_margin_loss_backward")
def soft_margin_backward(op: Op, grad: View, x: View, target: View, reduction: int) -> View:
    loop, value, wanted, share = _compare_backward(op, grad, x, target, reduction)
    odds = exp(-value * wanted).rounded(x.dtype)
    return loop.write(-wanted * odds / (1 + odds) * share)


def _weighted(loop: Loop, value: Value, weight: View | None) -> Value:
    return value if weight is None else value * loop.read(weight, value.dtype)


@lowers("binary_cross_entropy")
def cross_entropy(
    op: Op, x: View, target: View, weight: View | None = None, reduction: int = _MEAN
) -> View:
    if x.dtype is not target.dtype:
        raise Decline
    require_sizes(op, target.sizes, x.sizes)
    _require_within(op, x.sizes, weight)
    loop, value, wanted = _compare(op, x, target, reduction)
    for name, chance in (("input", value), ("target", wanted)):
        failure = Failure("RuntimeError", f"all elements of {name} should be between 0 and 1")
        loop.check((chance >= 0) & (chance <= 1), failure)
    loss = (wanted - 1) * maximum(log1p(-value), -100) - wanted * maximum(log(value), -100)
    return _write_loss(loop, _weighted(loop, loss, weight), reduction)


@lowers("binary_cross_entropy_backward")
def cross_entropy_backward(
    op: Op, grad: View, x: View, target: View, weight: View | None = None, reduction: int = _MEAN
) -> View:
    _require_within(op, x.sizes, weight)
    loop, value, wanted, share = _compare_backward(op, grad, x, target, reduction)
    slope = (value - wanted) / maximum((1 - value) * value, 1e-12)
    return loop.write(_weighted(loop, slope * share, weight))


@lowers("binary_cross_entropy_with_logits")
def cross_entropy_of_logits(
    op: Op,
    x: View,
    target: View,
    weight: View | None = None,
    positive_weight: View | None = None,
    reduction: int = _MEAN,
) -> View:
    _require_within(op, x.sizes, weight, positive_weight)
    loop, value, wanted = _compare(op, x, target, reduction)
    confidence = log_sigmoid(value)
    if positive_weight is not None:
        confidence = confidence * ((loop.read(positive_weight, value.dtype) - 1) * wanted + 1)
    return _write_loss(loop, _weighted(loop, (1 - wanted) * value - confidence, weight), reduction)
