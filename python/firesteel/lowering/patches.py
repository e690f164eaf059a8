"""A convolution as a matmul: each pixel of the result is the weight times a patch of the input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..ir.kernel import Index
from ..ir.plan import Call, View, product
from .images import CHANNELS_FIRST, CHANNELS_LAST, CONTIGUOUS, Order, fresh, laid, lies_in
from .loop import both
from .op import Op
from .shapes import typical
from .windows import Window, sliding

aten = torch.ops.aten

# From this many pixels on, a matmul for each image is as quick as one for the whole batch.
LARGE_PLANE = 512


class Geometry(NamedTuple):
    """Each has an entry for the height and one for the width."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def is_pointwise(self) -> bool:
        return self.size == self.stride == (1, 1) and not any(self.padding)

    @property
    def overlaps(self) -> bool:
        """Whether windows may reach into each other, or into padding."""
        return any(
            margin or (size - 1) * spacing >= step for size, step, margin, spacing in zip(*self)
        )

    def position(self, dim: int, pixel: Index, tap: Index) -> Index:
        return pixel * self.stride[dim] + tap * self.dilation[dim] - self.padding[dim]


def convolved(
    op: Op, x: View, weight: View, bias: View | None, geometry: Geometry, result: View
) -> View:
    """Like the gradients, it fills `result` or else gives a tensor in a quicker layout."""
    patches = _patches(op, x, geometry, result.sizes[2:])
    return _mixed(op, _as_matrix(op, weight), patches, bias, result)


def input_gradient(op: Op, grad: View, weight: View, geometry: Geometry, result: View) -> View:
    """Windows must not overlap, or else be small and a pixel apart."""
    matrix = _transposed(_as_matrix(op, weight))
    if geometry.is_pointwise:
        return _mixed(op, matrix, grad, None, result)
    sizes = (grad.sizes[0], matrix.sizes[0], *grad.sizes[2:])
    patches = _mixed(op, matrix, grad, None, fresh(op, _order_near(result), sizes))
    (_add_up if geometry.overlaps else _spread)(op, patches, geometry, result)
    return result


def weight_gradient(op: Op, grad: View, x: View, geometry: Geometry, result: View) -> View:
    x = _patches(op, x, geometry, grad.sizes[2:])
    result = result if lies_in(result, CONTIGUOUS) else fresh(op, CONTIGUOUS, result.sizes)
    target = _as_matrix(op, result)
    if _goes_by_image(op, grad, x):
        parts = op.temporary((x.sizes[0], *target.sizes), x.dtype)
        _multiply(op, _by_image(op, grad), _transposed(_by_image(op, x)), None, parts)
        loop = op.loop(parts.sizes, inner=[0])
        loop.store(target, loop.sum(loop.read(parts)))
    else:
        _multiply(op, _by_pixel(op, grad), _transposed(_by_pixel(op, x)), None, target)
    return result


def _patches(op: Op, x: View, geometry: Geometry, plane: Sequence[Index]) -> View:
    """An image whose channels hold, at each pixel of `plane`, all that its window covers."""
    if geometry.is_pointwise:
        return x
    (batch, channels), (height, width) = x.sizes[:2], geometry.size
    result = fresh(op, _order_near(x), (batch, channels * height * width, *plane))
    loop = op.loop((batch, channels, height, width, *plane))
    image, channel, row, column, *pixel = loop.index
    at = list(map(geometry.position, (0, 1), pixel, (row, column)))
    inside = loop.value(True, torch.bool)
    for dim in (0, 1):
        if geometry.padding[dim]:
            at[dim], fits = loop.within(at[dim], x.sizes[2 + dim])
            inside = both(inside, fits)
    place = [image, (channel * height + row) * width + column, *pixel]
    loop.store(result, loop.load(x, [image, channel, *at], inside), place)
    return result


def _spread(op: Op, patches: View, geometry: Geometry, result: View) -> None:
    """Puts patches that do not overlap back in their places."""
    plane, (height, width) = patches.sizes[2:], geometry.size
    if (plane[0] * height, plane[1] * width) != result.sizes[2:]:
        op.copy(result, 0)
    loop = op.loop((*result.sizes[:2], height, width, *plane))
    image, channel, row, column, *pixel = loop.index
    value = loop.load(patches, [image, (channel * height + row) * width + column, *pixel])
    at = map(geometry.position, (0, 1), pixel, (row, column))
    loop.store(result, value, [image, channel, *at])


def _add_up(op: Op, patches: View, geometry: Geometry, result: View) -> None:
    """Each element gathers its place in every patch that holds it."""
    shapes = zip(patches.sizes[2:], geometry.size, geometry.padding, geometry.dilation)
    axes = [sliding(extent, size, 1, -margin, -spacing) for extent, size, margin, spacing in shapes]
    window = Window(op, result.sizes, axes)
    (image, channel), taps = window.batch, window.taps()
    shares = [
        window.loop.load(patches, [image, channel * len(taps) + at, *pixel[2:]], inside)
        for at, (_, pixel, inside) in enumerate(taps)
    ]
    window.loop.store(result, window.combine("add", shares))


def _mixed(op: Op, matrix: View, x: View, bias: View | None, result: View) -> View:
    """The matrix times the channels of each pixel."""
    if bias is not None:
        bias = bias.restrided((*bias.sizes, 1), (*bias.strides, 1))
    by_image = _goes_by_image(op, x, result)
    if not _is_one_matrix(result) and not (by_image and lies_in(result, CONTIGUOUS)):
        result = fresh(op, CHANNELS_FIRST, result.sizes)
    if by_image:
        matrix = matrix.restrided((x.sizes[0], *matrix.sizes), (0, *matrix.strides))
        _multiply(op, matrix, _by_image(op, x), bias, _by_image(op, result))
    else:
        x = x if _is_one_matrix(x) else laid(op, x, _order_near(result))
        _multiply(op, matrix, _by_pixel(op, x), bias, _by_pixel(op, result))
    return result


def _order_near(x: View) -> Order:
    """Of the two in which a batch is one matrix, the one that takes no transposing."""
    return CHANNELS_LAST if lies_in(x, CHANNELS_LAST) else CHANNELS_FIRST


def _is_one_matrix(x: View) -> bool:
    return lies_in(x, _order_near(x))


def _goes_by_image(op: Op, a: View, b: View) -> bool:
    is_large = typical(op, product(a.sizes[2:])) >= LARGE_PLANE
    return is_large and not (_is_one_matrix(a) and _is_one_matrix(b))


def _as_matrix(op: Op, weight: View) -> View:
    """With a row for each channel of the result."""
    weight = laid(op, weight, CONTIGUOUS)
    return weight.restrided((weight.sizes[0], product(weight.sizes[1:])), (weight.strides[0], 1))


def _by_pixel(op: Op, x: View) -> View:
    """As one matrix, with a row for each channel and a column for each pixel of each image."""
    x = laid(op, x, _order_near(x))
    return x.restrided((x.sizes[1], x.sizes[0] * product(x.sizes[2:])), x.strides[1::2])


def _by_image(op: Op, x: View) -> View:
    """As such a matrix for each image."""
    x = laid(op, x, _order_near(x) if _is_one_matrix(x) else CONTIGUOUS)
    return x.restrided((*x.sizes[:2], product(x.sizes[2:])), (*x.strides[:2], x.strides[3]))


def _transposed(matrix: View) -> View:
    return matrix.permuted([*range(matrix.rank - 2), -1, -2])


def _multiply(op: Op, a: View, b: View, bias: View | None, target: View) -> None:
    """`bias` is one column."""
    if target.strides[-1] != 1:
        a, b, target = _transposed(b), _transposed(a), _transposed(target)
        bias = bias and bias.restrided(bias.sizes[:1], bias.strides[:1])
    plain, biased = (aten.mm, aten.addmm) if target.rank == 2 else (aten.bmm, aten.baddbmm)
    packet, args = (plain, (a, b)) if bias is None else (biased, (bias, a, b))
    name, written = str(packet.default), frozenset({target.buffer})
    origins = (op.node.name,)
    op.emit(Call(packet.out, args, {"out": target}, None, "library", name, written, True, origins))
