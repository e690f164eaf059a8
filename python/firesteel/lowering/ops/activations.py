"""Activation functions and their gradients."""

import functools
import math

from ...ir.math import erf, exp, sigmoid, tanh, where
from ...ir.value import Value
from ..op import Family
from ..pointwise import pointwise

lowers = Family()
elementwise = functools.partial(pointwise, lowers)

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@elementwise("relu")
def relu(x: Value) -> Value:
    return where(x < 0, 0, x)


@elementwise("threshold")
def threshold(x: Value, limit: Value, value: Value) -> Value:
    return where(x <= limit, value, x)


@elementwise("threshold_backward")
def threshold_backward(grad: Value, x: Value, limit: Value) -> Value:
    return where(x <= limit, 0, grad)


elementwise("sigmoid")(sigmoid)


@elementwise("sigmoid_backward")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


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
