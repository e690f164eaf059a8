"""Activation functions and their gradients.

Which way a comparison is written decides where NaN goes, so each follows ATen's CPU kernel.
"""

import functools
import math

import torch

from ...ir.dtypes import compute_type
from ...ir.math import erf, exp, expm1, isnan, log, log1p, maximum, minimum, sigmoid, tanh, where
from ...ir.plan import View
from ...ir.value import Operand, Value
from ..draft import Decline
from ..op import Family, Op
from ..pointwise import pointwise
from ..shapes import require_sizes

lowers = Family()
elementwise = functools.partial(pointwise, lowers)

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


# Straight pieces


@elementwise("relu")
def relu(x: Value) -> Value:
    return where(x < 0, 0, x)


@elementwise("threshold")
def threshold(x: Value, limit: Value, value: Value) -> Value:
    return where(x <= limit, value, x)


@elementwise("threshold_backward")
def threshold_backward(grad: Value, x: Value, limit: Value) -> Value:
    return where(x <= limit, 0, grad)


@elementwise("hardtanh")
def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return minimum(maximum(x, low), high)


@elementwise("hardtanh_backward")
def hardtanh_backward(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return where((x > low) & (x < high), grad, 0)


@elementwise("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return where(x > 0, x, x * slope)


@elementwise("leaky_relu_backward")
def leaky_relu_backward(grad: Value, x: Value, slope: Value, of_result: bool) -> Value:
    if of_result and (slope.constant is None or slope.constant < 0):
        raise Decline  # The result's sign then hides the input's, and ATen raises.
    return where(x > 0, grad, grad * slope)


@elementwise("_prelu_kernel_backward")
def prelu_backward(grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    return where(x > 0, grad, slope * grad), where(x > 0, 0, x * grad)


@elementwise("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return hardtanh(x + 3, 0, 6) / 6


@elementwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return where(abs(x) < 3, grad * (1 / 6), 0)


@elementwise("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardtanh(x + 3, 0, 6) / 6


@elementwise("hardswish_backward")
def hardswish_backward(grad: Value, x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


@elementwise("hardshrink", promotion="rounded")
def hardshrink(x: Value, width: Operand = 0.5) -> Value:
    return where(abs(x) <= width, 0, x)


@elementwise("softshrink", promotion="rounded")
def softshrink(x: Value, width: Operand = 0.5) -> Value:
    return where(x > width, x - width, where(x < -width, x + width, x * 0))


@elementwise("hardshrink_backward", "softshrink_backward", promotion="rounded")
def shrink_backward(grad: Value, x: Value, width: Value) -> Value:
    return where(abs(x) > width, grad, 0)


# Exponential tails


@elementwise("elu")
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return where(x < 0, expm1(x * input_scale) * (x.like(alpha) * scale), x * scale)


@elementwise("celu")
def celu(x: Value, alpha: Operand = 1) -> Value:
    if x.like(alpha).constant in (None, 0):
        raise Decline  # ATen raises for zero.
    return elu(x, alpha, 1, 1 / x.like(alpha))


@elementwise("elu_backward")
def elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, of_result: bool, x: Value
) -> Value:
    if of_result and (alpha.constant is None or alpha.constant < 0):
        raise Decline
    tail = x + alpha * scale if of_result else alpha * scale * exp(x * input_scale)
    return where(x > 0, grad * scale, grad * input_scale * tail)


@elementwise("softplus")
def softplus(x: Value, beta: Operand = 1, limit: Operand = 20) -> Value:
    return where(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@elementwise("softplus_backward")
def softplus_backward(grad: Value, x: Value, beta: Value, limit: Value) -> Value:
    growth = exp(x * beta)
    return where(x * beta > limit, grad, grad * growth / (growth + 1))


def log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@elementwise("log_sigmoid_forward")
def log_sigmoid_forward(x: Value) -> tuple[Value, Value]:
    """Computes `log(sigmoid(x))`.

    The second result is for ATen's backward on the CPU. Ours has no use for it.
    """
    return log_sigmoid(x), exp(-abs(x))


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(op: Op, grad: View, x: View, buffer: View) -> View:
    loop, dtype = op.loop(), op.output().dtype
    return loop.write(loop.read(grad, dtype) * sigmoid(-loop.read(x, dtype)))


@elementwise("mish")
def mish(x: Value) -> Value:
    return x * tanh(log1p(exp(x)))


@elementwise("mish_backward")
def mish_backward(grad: Value, x: Value) -> Value:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


# Sigmoids and gates

elementwise("sigmoid")(sigmoid)


@elementwise("sigmoid_backward")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


def _logit_type(op: Op) -> torch.dtype:
    """Picks the type that `logit` rounds to.

    The CPU's kernels round the limits and each step to a narrow float. A GPU's do not.
    """
    dtype = op.output().dtype
    return dtype if op.device.type == "cpu" else compute_type(dtype)


def _logit_limits(x: Value, eps: float, dtype: torch.dtype) -> tuple[Value, Value]:
    low = x.like(eps).rounded(dtype)
    return low, (1 - low).rounded(dtype)


@lowers("logit")
def logit(op: Op, tensor: View, eps: float | None = None) -> View:
    loop, dtype = op.loop(), _logit_type(op)
    x = loop.read(tensor, op.output().dtype)
    if eps is not None and eps >= 0:
        low, high = _logit_limits(x, eps, dtype)
        x = where(x < low, low, where(x > high, high, x))
    return loop.write(log((x / (1 - x).rounded(dtype)).rounded(dtype)))


@lowers("logit_backward")
def logit_backward(op: Op, grad: View, tensor: View, eps: float | None = None) -> View:
    loop, dtype = op.loop(), _logit_type(op)
    x = loop.read(tensor, op.output().dtype)
    slope = loop.read(grad, op.output().dtype) / (x * (1 - x).rounded(dtype)).rounded(dtype)
    if eps is None or eps < 0:
        return loop.write(where((x < 0) | (x > 1), math.nan, slope))
    low, high = _logit_limits(x, eps, dtype)
    outside = (x < low) | (x > high)
    return loop.write(where(outside | isnan(x) if op.device.type == "cpu" else outside, 0, slope))


@elementwise("tanh_backward")
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@elementwise("silu")
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@elementwise("silu_backward")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_tanh(x: Value) -> Value:
    return tanh(_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))


@elementwise("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + (_gelu_tanh(x) if approximate == "tanh" else erf(x * math.sqrt(0.5))))


@elementwise("gelu_backward")
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        step = _gelu_tanh(x)
        density = 0.5 * (1 - step * step) * (_GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        step = erf(x * math.sqrt(0.5))
        density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + step) + x * density)


def _halves(x: View, dim: int) -> tuple[View, View]:
    length = x.sizes[dim] // 2
    return x.narrowed(dim, 0, length), x.narrowed(dim, length, length)


@lowers("glu")
def glu(op: Op, x: View, dim: int = -1) -> View:
    loop = op.loop()
    value, gate = map(loop.read, _halves(x, dim))
    return loop.write(value * sigmoid(gate))


@lowers("glu_backward")
def glu_backward(op: Op, grad_output: View, x: View, dim: int) -> View:
    require_sizes(op, grad_output.sizes, _halves(x, dim)[0].sizes)
    loop = op.loop(grad_output.sizes)
    value, gate = map(loop.read, _halves(x, dim))
    grad, opening = loop.read(grad_output, x.dtype), sigmoid(gate)
    for_value, for_gate = _halves(op.output(), dim)
    loop.store(for_value, grad * opening)
    loop.store(for_gate, (1 - opening) * opening * value * grad)
    return op.output()
