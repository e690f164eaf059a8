"""Average pooling over sliding and adaptive windows, with its gradient."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core.index import maximum, minimum
from ...ir.kernel import Index
from ...ir.math import apply, where
from ...ir.plan import View, product
from ...ir.value import Value
from ..draft import Decline
from ..op import Family, Lowering, Op
from ..shapes import require_sizes
from ..windows import Axis, SlidingWindow, adaptive, covering, per_axis, sliding

lowers = Family()

# From a window's position along each axis, the factors of what its sum is divided by.
Divisor = Callable[[Sequence[Index]], Sequence[Index]]


def _divided(value: Value, factors: Sequence[Index]) -> Value:
    if all(isinstance(factor, int) for factor in factors):
        factors = [product(factors)]
    divisor = functools.reduce(operator.mul, map(value.like, factors))
    return apply("div" if value.dtype.is_floating_point else "quot", value, divisor)


def _averages(op: Op, x: View, axes: Sequence[Axis], divisor: Divisor) -> View:
    if not x.dtype.is_floating_point and x.dtype is not torch.int64:
        raise Decline
    window = SlidingWindow(op, op.output().sizes, axes)
    total = window.combine("add", [window.load(x, tap) for tap in window.taps()])
    return window.loop.write(_divided(total, divisor(window.point)))


def _gradients(op: Op, grad: View, axes: Sequence[Axis], divisor: Divisor) -> View:
    """Has each element gather its share of every window that holds it."""
    sizes = op.output().sizes
    require_sizes(op, grad.sizes[: -len(axes)], sizes[: -len(axes)])
    window = SlidingWindow(op, sizes, axes)
    shares = [
        where(tap.inside, _divided(window.load(grad, tap), divisor(tap.positions)), 0)
        for tap in window.taps()
    ]
    return window.loop.write(window.combine("add", shares))


def _sliding_geometry(
    plane: Sequence[Index],
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[list[tuple[int, ...]], Divisor]:
    shapes = per_axis(len(plane), size, stride or size, padding)

    def length(at: Index, extent: Index, shape: tuple[int, ...]) -> Index:
        count, step, before = shape
        margin = before if count_include_pad else 0
        if margin == before and not ceil_mode:
            return count
        start = at * step - before
        return minimum(start + count, extent + margin) - maximum(start, -margin)

    def divisor(point: Sequence[Index]) -> Sequence[Index]:
        return [divisor_override] if divisor_override else list(map(length, point, plane, shapes))

    return shapes, divisor


def avg_pool(rank: int, op: Op, x: View, *settings: Any) -> View:
    plane = x.sizes[-rank:]
    shapes, divisor = _sliding_geometry(plane, *settings)
    return _averages(op, x, [sliding(n, *shape) for n, shape in zip(plane, shapes)], divisor)


def avg_pool_backward(rank: int, op: Op, grad: View, x: View, *settings: Any) -> View:
    shapes, divisor = _sliding_geometry(x.sizes[-rank:], *settings)
    axes = [covering(n, *shape) for n, shape in zip(grad.sizes[-rank:], shapes)]
    return _gradients(op, grad, axes, divisor)


def _lengths(axes: Sequence[Axis]) -> Divisor:
    return lambda point: [
        axis.length if axis.end is None else axis.end(at) - axis.start(at)
        for axis, at in zip(axes, point)
    ]


def adaptive_avg_pool(rank: int, op: Op, x: View, output_size: Sequence[Index]) -> View:
    axes = list(map(adaptive, x.sizes[-rank:], op.output().sizes[-rank:]))
    return _averages(op, x, axes, _lengths(axes))


def adaptive_avg_pool_backward(rank: int, op: Op, grad: View, x: View) -> View:
    plane, parts = x.sizes[-rank:], grad.sizes[-rank:]
    divisor = _lengths(list(map(adaptive, plane, parts)))
    return _gradients(op, grad, list(map(adaptive, parts, plane)), divisor)


_BY_NAME: dict[str, Lowering] = {
    "avg_pool{}d": avg_pool,
    "avg_pool{}d_backward": avg_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_avg_pool_backward,
}
for _rank in (2, 3):
    for _name, _lowering in _BY_NAME.items():
        lowers(_name.format(_rank))(functools.partial(_lowering, _rank))
