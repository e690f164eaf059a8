"""Group norm and its gradient.

Small kernels find a factor and a term for each channel of each sample. What is left is a map over
the input's own shape, which fuses with the activation that follows.
"""

from collections.abc import Sequence

from ...ir.dtypes import compute_type
from ...ir.kernel import Index
from ...ir.math import rsqrt
from ...ir.plan import View, product
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op
from ..shapes import require_sizes
from .norms import Gradients
from .reductions import moments

lowers = Family()


def _grouped(x: View, groups: int, dim: int = 1) -> View:
    """Views a tensor with its channels as two dims: the group, and the place in the group."""
    members, step = x.sizes[dim] // groups, x.strides[dim]
    return x.restrided(
        (*x.sizes[:dim], groups, members, *x.sizes[dim + 1 :]),
        (*x.strides[:dim], step * members, step, *x.strides[dim + 1 :]),
    )


def _require_shapes(op: Op, x: View, shape: Sequence[Index], *parameters: View | None) -> None:
    if 0 in x.sizes or x.rank < 2:
        raise Decline
    require_sizes(op, (*x.sizes[:2], product(x.sizes[2:])), shape)
    for parameter in parameters:
        if parameter is not None:
            require_sizes(op, parameter.sizes, x.sizes[1:2])


def _of_channel(loop: Loop, tensor: View | None, like: Value, default: float) -> Value:
    """Reads a channel's value, in a loop over samples, groups and places."""
    if tensor is None:
        return like.like(default)
    groups = loop.sizes[1]
    assert isinstance(groups, int)
    return loop.read_along(_grouped(tensor, groups, 0), 1, 2).to(like.dtype)


@lowers("native_group_norm")
def group_norm(
    op: Op,
    x: View,
    weight: View | None,
    bias: View | None,
    samples: Index,
    channels: Index,
    area: Index,
    groups: int,
    eps: float,
) -> tuple[View, View, View]:
    _require_shapes(op, x, (samples, channels, area), weight, bias)
    grouped, dtype = _grouped(x, groups), compute_type(x.dtype)
    # The op's own statistics may be stored in a narrow type.
    means, inverses = (op.temporary(grouped.sizes[:2], dtype) for _ in range(2))
    loop = op.loop(grouped.sizes, inner=range(2, grouped.rank))
    mean, variance = moments(loop, loop.read(grouped))
    inverse = rsqrt(variance + eps)
    loop.store(means, mean)
    loop.store(inverses, inverse)
    statistics = loop.write(mean, 1), loop.write(inverse, 2)

    factors, terms = (op.temporary(x.sizes[:2], dtype) for _ in range(2))
    loop = op.loop(grouped.sizes[:3])
    mean = loop.read_along(means, 0, 1)
    factor = loop.read_along(inverses, 0, 1) * _of_channel(loop, weight, mean, 1)
    loop.store(_grouped(factors, groups), factor)
    loop.store(_grouped(terms, groups), _of_channel(loop, bias, mean, 0) - mean * factor)

    loop = op.loop(x.sizes)
    result = loop.read(x) * loop.read_along(factors, 0, 1) + loop.read_along(terms, 0, 1)
    return loop.write(result, 0), *statistics


@lowers("native_group_norm_backward")
def group_norm_backward(
    op: Op,
    grad_output: View,
    x: View,
    means: View,
    inverses: View,
    weight: View | None,
    samples: Index,
    channels: Index,
    area: Index,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    _require_shapes(op, x, (samples, channels, area), weight)
    grouped, dtype = _grouped(x, groups), compute_type(x.dtype)
    require_sizes(op, grad_output.sizes, x.sizes)
    require_sizes(op, means.sizes + inverses.sizes, grouped.sizes[:2] * 2)

    def statistics(loop: Loop) -> tuple[Value, Value]:
        return loop.read_along(means, 0, 1).to(dtype), loop.read_along(inverses, 0, 1).to(dtype)

    # Over each channel of each sample: the gradient, and its product with the normalized input.
    totals, projections = (op.temporary(grouped.sizes[:3], dtype) for _ in range(2))
    loop = op.loop(grouped.sizes, inner=range(3, grouped.rank))
    grad, (mean, inverse) = loop.read(_grouped(grad_output, groups), dtype), statistics(loop)
    loop.store(totals, loop.sum(grad))
    loop.store(projections, loop.sum(grad * (loop.read(grouped) - mean)) * inverse)

    results: list[View | None] = [None, None, None]
    loop = op.loop(totals.sizes, inner=[0])
    for at, parts in ((1, projections), (2, totals)):
        if wanted[at] and op.example[at] is not None:
            results[at] = op.output(at)
            loop.store(_grouped(op.output(at), groups, 0), loop.sum(loop.read(parts)))
    if wanted[0]:
        of_grad, of_input, terms = (op.temporary(x.sizes[:2], dtype) for _ in range(3))
        loop = op.loop(totals.sizes, inner=[2])
        mean, inverse = statistics(loop)
        gain, share = _of_channel(loop, weight, mean, 1), inverse / (totals.sizes[2] * area)
        slope = -loop.sum(loop.read(projections) * gain) * inverse * share
        loop.store(_grouped(of_grad, groups), inverse * gain)
        loop.store(_grouped(of_input, groups), slope)
        loop.store(
            _grouped(terms, groups), -loop.sum(loop.read(totals) * gain) * share - slope * mean
        )
        loop = op.loop(x.sizes)
        result = loop.read(grad_output, dtype) * loop.read_along(of_grad, 0, 1)
        result = result + loop.read(x) * loop.read_along(of_input, 0, 1)
        results[0] = loop.write(result + loop.read_along(terms, 0, 1), 0)
    return results[0], results[1], results[2]
