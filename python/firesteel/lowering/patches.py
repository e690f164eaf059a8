"""A convolution as a matmul: each pixel of the result is the weight times a patch of the input."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._core.index import dot
from ..ir.kernel import Index
from ..ir.plan import View, product
from ..ir.value import Value
from .contractions import contract
from .dot_products import matrix_by_vector
from .image_memory import fresh, laid
from .images import CHANNELS_FIRST, CHANNELS_LAST, CONTIGUOUS, Order, lies_in
from .loop import Loop, both
from .op import Op
from .shapes import typical

# From this many pixels on, a matmul for each image is as quick as one for the whole batch.
LARGE_PLANE = 128


class Geometry(NamedTuple):
    """A convolution's window. Each field has an entry for the height and one for the width."""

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
    """Convolves. Like the gradients, it fills `result` or gives a tensor in a quicker layout."""
    weight = _dense(op, weight)
    patches = _patches(op, x, weight, geometry, result.sizes[2:])
    return _mixed(op, _as_matrix(weight), patches, bias, result)


def input_gradient(op: Op, grad: View, weight: View, geometry: Geometry, result: View) -> View:
    """Computes the input's gradient. Windows must not overlap."""
    weight = _dense(op, weight)
    matrix = _transposed(_as_matrix(weight))
    if geometry.is_pointwise:
        return _mixed(op, matrix, grad, None, result)
    plane = grad.sizes[2:]
    sizes = (grad.sizes[0], matrix.sizes[0], *plane)
    patches = _mixed(op, matrix, grad, None, fresh(op, _order_near(result), sizes))
    if tuple(map(operator.mul, plane, geometry.size)) != result.sizes[2:]:
        op.copy(result, 0)
    loop, in_patches, in_image = _over_patches(op, result, weight, geometry, plane)
    loop.store(result, loop.load(patches, in_patches), in_image)
    return result


def strided_input_gradient(
    op: Op, grad: View, weight: View, geometry: Geometry, result: View
) -> View:
    """Computes the gradient of each patch, and adds up the few that cover a pixel. No dilation."""
    weight, plane = laid(op, weight, CHANNELS_LAST), grad.sizes[2:]
    matrix = _transposed(_as_matrix(weight))
    patches = fresh(op, CHANNELS_LAST, (grad.sizes[0], matrix.sizes[0], *plane))
    patches = _mixed(op, matrix, laid(op, grad, CHANNELS_LAST), None, patches)
    loop = op.loop(result.sizes)
    image, channel, *pixel = loop.index

    def covering(dim: int) -> Iterator[tuple[Index, Index, Value]]:
        """Yields each window that may cover the pixel, its tap there, and whether it does."""
        size, step = geometry.size[dim], geometry.stride[dim]
        at = pixel[dim] + geometry.padding[dim]
        for back in range(-(-size // step)):
            window, is_inside = loop.within(at // step - back, plane[dim])
            tap, is_covered = loop.within(at % step + back * step, size)
            yield window, tap, both(is_inside, is_covered)

    terms = [
        loop.load(
            patches,
            [image, dot((channel, row, column), weight.strides[1:]), down, across],
            both(a, b),
        )
        for (down, row, a), (across, column, b) in itertools.product(covering(0), covering(1))
    ]
    loop.store(result, functools.reduce(operator.add, terms))
    return result


def weight_gradient(op: Op, grad: View, x: View, geometry: Geometry, result: View) -> View:
    order = CONTIGUOUS if lies_in(result, CONTIGUOUS) else CHANNELS_LAST
    result = laid(op, result, order) if lies_in(result, order) else fresh(op, order, result.sizes)
    x, target = _patches(op, x, result, geometry, grad.sizes[2:]), _as_matrix(result)
    # A gradient for each image must not take much more room than the images do.
    room = 2 * product(x.sizes[2:]) * sum(target.sizes)
    if _goes_by_image(op, grad, x) and typical(op, target.numel) <= typical(op, room):
        parts = op.temporary((x.sizes[0], *target.sizes), x.dtype)
        _multiply(op, _by_image(op, grad), _transposed(_by_image(op, x)), None, parts)
        loop = op.loop(parts.sizes, inner=[0])
        loop.store(target, loop.sum(loop.read(parts)))
    else:
        _multiply(op, _by_pixel(op, grad), _transposed(_by_pixel(op, x)), None, target)
    return result


def is_filled_directly(op: Op, result: View) -> bool:
    """Whether a matmul can write the image as it lies, at full speed."""
    return _is_one_matrix(result) or _has_large_planes(op, result)


def _patches(op: Op, x: View, weight: View, geometry: Geometry, plane: Sequence[Index]) -> View:
    """Builds an image whose channels hold, at each pixel of `plane`, all that its window covers."""
    if geometry.is_pointwise:
        return x
    result = fresh(op, _order_near(x), (x.sizes[0], product(weight.sizes[1:]), *plane))
    loop, in_patches, in_image = _over_patches(op, x, weight, geometry, plane)
    inside = loop.value(True, torch.bool)
    for dim, margin in enumerate(geometry.padding, 2):
        if margin:
            in_image[dim], fits = loop.within(in_image[dim], x.sizes[dim])
            inside = both(inside, fits)
    loop.store(result, loop.load(x, in_image, inside), in_patches)
    return result


def _over_patches(
    op: Op, x: View, weight: View, geometry: Geometry, plane: Sequence[Index]
) -> tuple[Loop, list[Index], list[Index]]:
    """Starts a loop, with its point in the patches and in the image.

    A patch lies as a filter does.
    """
    loop = op.loop((*x.sizes[:2], *geometry.size, *plane))
    image, channel, row, column, *pixel = loop.index
    place = dot((channel, row, column), weight.strides[1:])
    covered = map(geometry.position, (0, 1), pixel, (row, column))
    return loop, [image, place, *pixel], [image, channel, *covered]


def _mixed(op: Op, matrix: View, x: View, bias: View | None, result: View) -> View:
    """Multiplies the channels of each pixel by the matrix."""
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
    """Picks, of the two orders in which a batch is one matrix, the one with no transposing."""
    return CHANNELS_LAST if lies_in(x, CHANNELS_LAST) else CHANNELS_FIRST


def _is_one_matrix(x: View) -> bool:
    return lies_in(x, _order_near(x))


def _has_large_planes(op: Op, x: View) -> bool:
    return typical(op, product(x.sizes[2:])) >= LARGE_PLANE


def _goes_by_image(op: Op, a: View, b: View) -> bool:
    return _has_large_planes(op, a) and not (_is_one_matrix(a) and _is_one_matrix(b))


def _dense(op: Op, weight: View) -> View:
    return laid(op, weight, CHANNELS_LAST if lies_in(weight, CHANNELS_LAST) else CONTIGUOUS)


def _as_matrix(weight: View) -> View:
    """Views a weight with a row for each filter."""
    return weight.restrided((weight.sizes[0], product(weight.sizes[1:])), (weight.strides[0], 1))


def _by_pixel(op: Op, x: View) -> View:
    """Views a batch as one matrix, with a row for each channel and a column for each pixel."""
    x = laid(op, x, _order_near(x))
    return x.restrided((x.sizes[1], x.sizes[0] * product(x.sizes[2:])), x.strides[1::2])


def _by_image(op: Op, x: View) -> View:
    """Views a batch as a matrix for each image, with a row for each channel."""
    x = laid(op, x, _order_near(x) if _is_one_matrix(x) else CONTIGUOUS)
    return x.restrided((*x.sizes[:2], product(x.sizes[2:])), (*x.strides[:2], x.strides[3]))


def _transposed(matrix: View) -> View:
    return matrix.permuted([*range(matrix.rank - 2), -1, -2])


def _multiply(op: Op, a: View, b: View, bias: View | None, target: View) -> None:
    """Emits the matmul that fills `target`. `bias` is one column."""
    if target.strides[-1] != 1:
        a, b, target = _transposed(b), _transposed(a), _transposed(target)
        bias = bias and bias.restrided(bias.sizes[:1], bias.strides[:1])
    if target.sizes[-2] == 1:  # One pixel, as in a squeeze-and-excite.
        matrix_by_vector(op, target, *filter(None, [bias]), a, b)
    else:
        contract(op, target, a, b, bias)
