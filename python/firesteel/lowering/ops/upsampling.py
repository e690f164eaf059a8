"""Resizing by nearest, linear and cubic interpolation, with the gradients.

Tracing rewrites most uses of these into indexing. What it leaves whole arrives here.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...ir.dtypes import compute_type
from ...ir.kernel import Index
from ...ir.math import floor, maximum, minimum, where
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op
from ..scattering import Sent, scattered, summed_repeatably
from ..shapes import position_type, require_ordered, require_sizes

lowers = Family()

_CUBIC_SLOPE = -0.75


class _Resize(NamedTuple):
    """One dim."""

    source: Index
    target: Index
    scale: float | None
    align_corners: bool

    def pitch(self, like: Value) -> Value:
        """Says how far apart neighbours of the target lie in the source."""
        source, target = like.like(self.source), like.like(self.target)
        if self.align_corners:
            return where(target > 1, (source - 1) / (target - 1), 0)
        if self.scale is None or self.scale <= 0:
            return source / target
        return like.like(1 / self.scale)

    def centre(self, at: Value, pitch: Value) -> Value:
        return pitch * at if self.align_corners else pitch * (at + 0.5) - 0.5

    def pitch_unless_equal(self, like: Value) -> Value:
        """Returns the pitch, but between equal sizes a given scale counts for nothing."""
        return where(like.like(self.source) == self.target, 1, self.pitch(like))


class _Method(NamedTuple):
    taps: int
    # From a position in the target and a tap's number, a position in the source and its weight.
    tap: Callable[[Loop, _Resize, Value, Index], tuple[Value, Value]]


def _nearest(loop: Loop, resize: _Resize, at: Value, tap: Index) -> tuple[Value, Value]:
    near = at.to(torch.float32)
    position = floor(near * resize.pitch_unless_equal(near))
    doubles = near.like(resize.target) == 2 * resize.source
    return where(doubles, floor(near * 0.5), position), at.like(1)


def _nearest_exact(loop: Loop, resize: _Resize, at: Value, tap: Index) -> tuple[Value, Value]:
    near = at.to(torch.float32)
    return floor((near + 0.5) * resize.pitch(near)), at.like(1)


def _linear(loop: Loop, resize: _Resize, at: Value, tap: Index) -> tuple[Value, Value]:
    centre = maximum(resize.centre(at, resize.pitch_unless_equal(at)), 0)
    left = minimum(floor(centre), resize.source - 1)
    past = minimum(centre - left, 1)
    return left + tap, where(loop.less(tap, 1), 1 - past, past)


def _cubic(loop: Loop, resize: _Resize, at: Value, tap: Index) -> tuple[Value, Value]:
    centre = resize.centre(at, resize.pitch(at))
    left = minimum(floor(centre), resize.source - 1)
    x, a = abs(minimum(centre - left, 1) - (tap - 1)), _CUBIC_SLOPE
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return left + (tap - 1), where(x <= 1, near, far)


def _source(
    loop: Loop,
    method: _Method,
    resizes: Sequence[_Resize],
    taps: Sequence[Index],
    dtype: torch.dtype,
) -> tuple[list[Index], Value]:
    """Returns the coordinates and the weight of one tap. The loop starts with the target's dims."""
    if not dtype.is_floating_point:
        raise Decline
    coordinates, weights = loop.index[:2], []
    for at, resize, tap in zip(loop.index[2:], resizes, taps):
        position, weight = method.tap(loop, resize, loop.value(at, compute_type(dtype)), tap)
        position = position.to(position_type(resize.source + method.taps))
        position = minimum(maximum(position, 0), resize.source - 1)
        coordinates.append(loop.bind(position, resize.source))
        weights.append(weight)
    return coordinates, functools.reduce(operator.mul, weights)


def _resizes(
    op: Op,
    source: Sequence[Index],
    target: Sequence[Index],
    align_corners: bool,
    scales: Sequence[float | None],
) -> list[_Resize]:
    for size in source[2:]:
        require_ordered(op, (1, size))
    given = itertools.chain(scales, itertools.repeat(None))
    return [_Resize(*dim, align_corners) for dim in zip(source[2:], target[2:], given)]


def interpolate(
    method: _Method, op: Op, x: View, size: object, align_corners: bool, *scales: float | None
) -> View:
    resizes = _resizes(op, x.sizes, op.output().sizes, align_corners, scales)
    loop = op.loop()
    terms = []
    for taps in itertools.product(range(method.taps), repeat=len(resizes)):
        coordinates, weight = _source(loop, method, resizes, taps, x.dtype)
        terms.append(loop.load(x, coordinates) * weight)
    return loop.write(functools.reduce(operator.add, terms))


def interpolate_backward(
    method: _Method,
    op: Op,
    grad: View,
    output_size: Sequence[Index],
    input_size: Sequence[Index],
    align_corners: bool,
    *scales: float | None,
) -> View:
    require_sizes(op, grad.sizes, [*input_size[:2], *output_size])
    resizes = _resizes(op, input_size, grad.sizes, align_corners, scales)

    def send() -> Sent:
        sizes = [*grad.sizes, *[method.taps] * len(resizes)]
        loop = op.loop(sizes, inner=range(2, len(sizes)))
        at, taps = loop.index[: grad.rank], loop.index[grad.rank :]
        coordinates, weight = _source(loop, method, resizes, taps, grad.dtype)
        return Sent(loop, coordinates, loop.load(grad, at) * weight)

    # Of these gradients, eager's CUDA kernels gather the nearest neighbour's and scatter the rest.
    return summed_repeatably(op, 0, send) if method.taps == 1 else scattered(op, 0, send, "add")


def nearest(method: _Method, op: Op, x: View, size: object, *scales: float | None) -> View:
    resizes = _resizes(op, x.sizes, op.output().sizes, False, scales)
    loop = op.loop()
    coordinates, _ = _source(loop, method, resizes, [0] * len(resizes), torch.float32)
    return loop.write(loop.load(x, coordinates))


def nearest_backward(
    method: _Method,
    op: Op,
    grad: View,
    output_size: Sequence[Index],
    input_size: Sequence[Index],
    *scales: float | None,
) -> View:
    return interpolate_backward(method, op, grad, output_size, input_size, False, *scales)


for _name, _method in {
    **dict.fromkeys(("linear1d", "bilinear2d", "trilinear3d"), _Method(2, _linear)),
    "bicubic2d": _Method(4, _cubic),
}.items():
    lowers(f"upsample_{_name}.default")(functools.partial(interpolate, _method))
    lowers(f"upsample_{_name}_backward")(functools.partial(interpolate_backward, _method))

for _name, _method in {
    "upsample_nearest": _Method(1, _nearest),
    "_upsample_nearest_exact": _Method(1, _nearest_exact),
}.items():
    for _rank in (1, 2, 3):
        lowers(f"{_name}{_rank}d.default")(functools.partial(nearest, _method))
        lowers(f"{_name}{_rank}d_backward")(functools.partial(nearest_backward, _method))
