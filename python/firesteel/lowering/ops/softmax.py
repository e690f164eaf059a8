"""Softmax, its logarithm and their gradients, each as one kernel."""

import torch

from ...ir.math import exp, log, where
from ...ir.plan import View
from ..op import Family, Op

lowers = Family()


@lowers("_softmax")
def softmax(op: Op, x: View, dim: int, half_to_float: bool) -> View:
    loop = op.loop(inner=[dim])
    value = loop.read(x)
    weight = exp(value - loop.reduce("maximum", value))
    return loop.write(weight * (1 / loop.sum(weight)))


@lowers("_safe_softmax")
def safe_softmax(op: Op, x: View, dim: int, dtype: torch.dtype | None = None) -> View:
    """Compute a softmax in which a row that is all -inf gives zeros."""
    loop = op.loop(inner=[dim])
    value = loop.read(x, op.output().dtype)
    peak = loop.reduce("maximum", value)
    masked_out = peak == float("-inf")
    weight = exp(value - where(masked_out, 0, peak))
    return loop.write(weight * where(masked_out, 0, 1 / loop.sum(weight)))


@lowers("_log_softmax")
def log_softmax(op: Op, x: View, dim: int, half_to_float: bool) -> View:
    loop = op.loop(inner=[dim])
    value = loop.read(x)
    shifted = value - loop.reduce("maximum", value)
    return loop.write(shifted - log(loop.sum(exp(shifted))))


@lowers("_softmax_backward_data")
def softmax_backward(op: Op, grad_output: View, output: View, dim: int, dtype: torch.dtype) -> View:
    loop = op.loop(inner=[dim])
    grad, y = loop.read(grad_output), loop.read(output)
    return loop.write(y * (grad - loop.sum(grad * y)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(
    op: Op, grad_output: View, output: View, dim: int, dtype: torch.dtype
) -> View:
    loop = op.loop(inner=[dim])
    grad = loop.read(grad_output)
    return loop.write(grad - exp(loop.read(output)) * loop.sum(grad))
