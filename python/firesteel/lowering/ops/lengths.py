"""Vector norms and distances, and the ops that rescale by one."""

import math

from ..._core.index import proves_le
from ...ir.math import apply, sqrt, where
from ...ir.plan import Argument, View
from ...ir.value import Value
from ..draft import Decline, Scalar
from ..loop import Loop
from ..op import Family, Op
from ..shapes import broadcast_sizes, require_sizes, unsqueezed
from .reductions import Dims, rows_of

lowers = Family()


def _sum_of_powers(loop: Loop, value: Value, order: Scalar) -> Value:
    if not isinstance(order, int | float):
        raise Decline
    if order == 2:
        return loop.sum(value * value)
    return loop.sum(abs(value) if order == 1 else apply("pow", abs(value), order))


def _length(loop: Loop, value: Value, order: Scalar) -> Value:
    if not isinstance(order, int | float) or not value.dtype.is_floating_point:
        raise Decline
    if (order < 0 or order == math.inf) and not proves_le(1, loop.row_length):
        raise Decline  # An empty row has no such norm.
    if order == 0:
        return loop.sum((value != 0).to(value.dtype))
    if loop.row_length == 1:
        return abs(value)
    if math.isinf(order):
        return loop.reduce("maximum" if order > 0 else "minimum", abs(value))
    total = _sum_of_powers(loop, value, order)
    return total if order == 1 else sqrt(total) if order == 2 else apply("pow", total, 1 / order)


@lowers("linalg_vector_norm", "norm")
def vector_norm(
    op: Op, x: View, order: Scalar = 2, dims: Dims = None, keepdim: bool = False, **dtype: Argument
) -> View:
    loop = rows_of(op, x, dims)
    value = loop.read(x, op.output().dtype)
    return loop.write(_length(loop, value, 2 if order is None else order))


@lowers("linalg__powsum")
def sum_of_powers(
    op: Op, x: View, order: Scalar = 2, dims: Dims = None, keepdim: bool = False, **dtype: Argument
) -> View:
    loop = rows_of(op, x, dims)
    return loop.write(_sum_of_powers(loop, loop.read(x, op.output().dtype), order))


@lowers("dist")
def distance(op: Op, a: View, b: View, order: Scalar = 2) -> View:
    sizes, dtype = broadcast_sizes(op, a.sizes, b.sizes), op.output().dtype
    loop = op.loop(sizes, inner=range(len(sizes)))
    return loop.write(_length(loop, loop.read(a, dtype) - loop.read(b, dtype), order))


@lowers("_cdist_forward")
def pairwise_distances(op: Op, a: View, b: View, order: float, compute_mode: int | None) -> View:
    """Computes the distances between all pairs of points.

    ATen takes Euclidean distances between many points from a matmul, which is quicker.
    """
    if order == 2 or a.dtype is not b.dtype:
        raise Decline
    require_sizes(op, a.sizes[-1:], b.sizes[-1:])
    loop = op.loop((*op.output().sizes, a.sizes[-1]), inner=[-1])
    gap = loop.read(unsqueezed(a, a.rank - 1)) - loop.read(unsqueezed(b, b.rank - 2))
    return loop.write(_length(loop, gap, order))


def _slices(op: Op, x: View, dim: int) -> Loop:
    """Starts a loop with a row for each position along `dim`."""
    if x.rank == 0:
        raise Decline
    return op.loop(x.sizes, inner=[other for other in range(x.rank) if other != dim % x.rank])


@lowers("renorm")
def renorm(op: Op, x: View, order: Scalar, dim: int, longest: Scalar) -> View:
    loop = _slices(op, x, dim)
    value = loop.read(x)
    length, limit = _length(loop, value, order), loop.read(longest, value.dtype)
    return loop.write(value * where(length > limit, limit / (length + 1e-7), 1))


def _require_one_for_each_slice(op: Op, x: View, dim: int, *tensors: View) -> None:
    sizes = [size if at == dim % x.rank else 1 for at, size in enumerate(x.sizes)]
    for tensor in tensors:
        require_sizes(op, tensor.sizes, sizes)


@lowers("_weight_norm_interface")
def weight_norm(op: Op, direction: View, gain: View, dim: int = 0) -> tuple[View, View]:
    _require_one_for_each_slice(op, direction, dim, gain, op.output(1))
    loop = _slices(op, direction, dim)
    value = loop.read(direction)
    length = _length(loop, value, 2)
    return loop.write(value * (loop.read(gain, value.dtype) / length), 0), loop.write(length, 1)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    op: Op, grad_output: View, direction: View, gain: View, lengths: View, dim: int
) -> tuple[View, View]:
    require_sizes(op, grad_output.sizes, direction.sizes)
    _require_one_for_each_slice(op, direction, dim, gain, lengths)
    loop = _slices(op, direction, dim)
    value = loop.read(direction)
    grad, inverse = loop.read(grad_output, value.dtype), 1 / loop.read(lengths, value.dtype)
    grad_gain = loop.sum(grad * value) * inverse
    across = grad - value * (grad_gain * inverse)
    grad_direction = across * (loop.read(gain, value.dtype) * inverse)
    return loop.write(grad_direction, 0), loop.write(grad_gain, 1)
