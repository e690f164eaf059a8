"""Max pooling over sliding, adaptive and fractional windows, with its gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core.index import maximum, proves_le
from ...ir.dtypes import lowest
from ...ir.kernel import Index
from ...ir.math import isnan, minimum, where
from ...ir.math import maximum as larger
from ...ir.plan import Argument, View, product
from ..draft import Decline
from ..indexing import OUT_OF_BOUNDS, coordinate
from ..op import Family, Lowering, Op
from ..scattering import Sender, Sent, scattered, summed_repeatably
from ..shapes import position_type, ravel, require_ordered, require_sizes, unravel
from ..windows import Axis, SlidingWindow, adaptive, covering, per_axis, sliding

lowers = Family()

_MOST_GATHERED_WINDOWS = 9


def _largest(
    window: SlidingWindow, x: View, starts: Sequence[Index], first_inside: Sequence[Index]
) -> tuple[View, View]:
    """Finds each window's largest element.

    The first of equal elements wins, or the last NaN. Indices address the unpadded plane.
    """
    if x.dtype is torch.bool:
        raise Decline
    loop, taps = window.loop, window.taps(starts)
    floor = lowest(x.dtype)
    values = [where(tap.inside, window.load(x, tap), floor) for tap in taps]
    best = window.combine("maximum", values)
    plane = x.sizes[-len(starts) :]
    dtype = position_type(product(plane))
    ranks = []
    for tap, value in zip(taps, values):
        position = loop.value(ravel(tap.positions, plane), dtype)
        rank = where(value == best, position, torch.iinfo(dtype).max)
        ranks.append(where(isnan(value), ~position, rank) if x.dtype.is_floating_point else rank)
    winner = window.combine("minimum", ranks)
    # When nothing beats the padding, the padding must not win.
    winner = where(best == floor, ravel(first_inside, plane), larger(winner, ~winner))
    return loop.write(best, 0), loop.write(winner, 1)


def max_pool(
    rank: int,
    op: Op,
    x: View,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[View, View]:
    shapes = per_axis(rank, size, stride or size, padding, dilation)
    axes = [sliding(extent, *shape) for extent, shape in zip(x.sizes[-rank:], shapes)]
    window = SlidingWindow(op, op.output(0).sizes, axes)
    starts = window.starts()
    first_inside = [maximum(start, start % axis.step) for start, axis in zip(starts, axes)]
    return _largest(window, x, starts, first_inside)


def adaptive_max_pool(
    rank: int, op: Op, x: View, output_size: Sequence[Index]
) -> tuple[View, View]:
    sizes = op.output(0).sizes
    window = SlidingWindow(op, sizes, list(map(adaptive, x.sizes[-rank:], sizes[-rank:])))
    return _largest(window, x, window.starts(), window.starts())


def fractional_max_pool(
    rank: int, op: Op, x: View, size: Sequence[int], output_size: Sequence[Index], samples: View
) -> tuple[View, View]:
    if samples.rank != 3 or samples.dtype is not x.dtype or x.dtype.itemsize < 4:
        raise Decline  # ATen places the windows of narrow floats with narrow arithmetic.
    sizes, plane = op.output(0).sizes, x.sizes[-rank:]
    for needed, given in zip([1, *x.sizes[:-rank], rank][-3:], samples.sizes):
        require_ordered(op, (needed, given))
    axes = [Axis(n, count, lambda at: at) for n, (count,) in zip(plane, per_axis(rank, size))]
    for axis, parts in zip(axes, sizes[-rank:]):
        require_ordered(op, (axis.length, axis.length + parts - 1, axis.extent))
    window = SlidingWindow(op, sizes, axes)
    loop, starts = window.loop, []
    # In two dims, the width's sample comes first.
    for axis, at, parts, slot in zip(
        axes, window.point, sizes[-rank:], (1, 0) if rank == 2 else range(3)
    ):
        sample = loop.load(samples, [*[0, *window.batch][-2:], slot])
        last = axis.extent - axis.length
        pitch = sample.like(last) / maximum(parts - 1, 1)
        start = ((sample + at) * pitch).to(torch.int64) - (sample * pitch).to(torch.int64)
        start = where(loop.less(at, parts - 1), minimum(larger(start, 0), last), last)
        starts.append(loop.bind(start, last + 1))
    return _largest(window, x, starts, starts)


def max_pool_backward(
    rank: int,
    op: Op,
    grad: View,
    x: View,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: View,
) -> View:
    shapes = per_axis(rank, size, stride or size, padding, dilation)
    axes = [
        covering(extent, (count - 1) * spacing + 1, step, before)._replace(end=None)
        for extent, (count, step, before, spacing) in zip(grad.sizes[-rank:], shapes)
    ]
    # Along a row, neighbours fall in the same window, so a CPU would load them lane by lane.
    runs_along_rows = op.device.type == "cpu" and op.output().strides[-1] == 1
    windows = product([axis.length for axis in axes])
    if runs_along_rows or not proves_le(windows, _MOST_GATHERED_WINDOWS):
        return _to_plane(rank, op, grad, indices, summed_repeatably)
    _require_planes(rank, op, grad, indices)
    window, plane = SlidingWindow(op, x.sizes, axes), x.sizes[-rank:]
    here, dtype = ravel(window.point, plane), position_type(product(plane))
    shares = [
        where(window.load(indices, tap).to(dtype) == here, window.load(grad, tap), 0)
        for tap in window.taps()
    ]
    return window.loop.write(window.combine("add", shares))


def sent_back(rank: int, op: Op, grad: View, x: View, *rest: Any) -> View:
    """Adds each gradient to the element that won."""
    return _to_plane(rank, op, grad, rest[-1], functools.partial(scattered, combine="add"))


def max_unpool(rank: int, op: Op, x: View, indices: View, *geometry: Argument) -> View:
    return _to_plane(rank, op, x, indices, scattered)


def _to_plane(
    rank: int, op: Op, values: View, indices: View, deliver: Callable[[Op, int, Sender], View]
) -> View:
    _require_planes(rank, op, values, indices)
    plane = op.output().sizes[-rank:]

    def send() -> Sent:
        loop = op.loop(values.sizes, inner=range(-rank, 0))
        position = coordinate(loop, indices, loop.index, product(plane), OUT_OF_BOUNDS)
        return Sent(loop, loop.index[:-rank] + unravel(position, plane), loop.read(values))

    return deliver(op, 0, send)


def _require_planes(rank: int, op: Op, values: View, indices: View) -> None:
    require_sizes(op, indices.sizes, values.sizes)
    require_sizes(op, values.sizes[:-rank], op.output().sizes[:-rank])


_BY_NAME: dict[str, Lowering] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": sent_back,
    "fractional_max_pool{}d": fractional_max_pool,
    "fractional_max_pool{}d_backward": sent_back,
    "max_unpool{}d": max_unpool,
}
for _rank in (2, 3):
    for _name, _lowering in _BY_NAME.items():
        lowers(_name.format(_rank))(functools.partial(_lowering, _rank))
