"""The weight's gradient of a depthwise convolution, as a loop with channels across the lanes."""

from ..ir.plan import View
from .image_memory import fresh, laid
from .images import CHANNELS_LAST
from .loop import both
from .op import Op
from .patches import Geometry


def weight_gradient(op: Op, grad: View, x: View, geometry: Geometry, result: View) -> View:
    grad, x = laid(op, grad, CHANNELS_LAST), _padded(op, x, geometry)
    batch, channels, *plane = grad.sizes
    height, width = geometry.size
    parts = op.temporary((batch, height, width, channels), x.dtype)
    # One sweep of a plane serves a whole row of the window.
    loop = op.loop((batch, height, channels, *plane), inner=[3, 4])
    image, row, channel, *pixel = loop.index
    top, left = (at * step for at, step in zip(pixel, geometry.stride))
    weight = loop.load(grad, [image, channel, *pixel])
    for column in range(width):
        at = top + row * geometry.dilation[0], left + column * geometry.dilation[1]
        total = loop.sum(weight * loop.load(x, [image, channel, *at]))
        loop.store(parts, total, [image, row, column, channel])
    loop = op.loop(parts.sizes, inner=[0])
    _, *tap, channel = loop.index
    loop.store(result, loop.sum(loop.read(parts)), [channel, 0, *tap])
    return result


def _padded(op: Op, x: View, geometry: Geometry) -> View:
    if not any(geometry.padding):
        return laid(op, x, CHANNELS_LAST)
    plane = [size + 2 * margin for size, margin in zip(x.sizes[2:], geometry.padding)]
    result = fresh(op, CHANNELS_LAST, (*x.sizes[:2], *plane))
    loop = op.loop(result.sizes)
    (row, fits_down), (column, fits_across) = (
        loop.within(at - margin, size)
        for at, margin, size in zip(loop.index[2:], geometry.padding, x.sizes[2:])
    )
    inside = both(fits_down, fits_across)
    loop.store(result, loop.load(x, [*loop.index[:2], row, column], inside))
    return result
