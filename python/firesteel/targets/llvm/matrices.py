"""A contraction as the batches of matrices that the extension's kernel multiplies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._compat.global_state import cpu_float32_is_exact
from ...ir.kernel import Index
from ...ir.plan import Contraction, Plan, Sliding, View, product
from .extension import ExtensionJob, has_extension_kernel

# As in rust/src/matmul.
_MOST_TAPS, _MOST_TERMS = 288, 576
# With fewer filters in a group, or fewer channels in a block, the library's kernel is quicker.
FEWEST_FILTERS, _SHORTEST_RUN = 16, 16
# The kernel computes a whole vector of columns, so most of its work on a narrower result is wasted.
_FEWEST_COLUMNS = 8
_SMALL = 1 << 12  # With so few multiplications, the cost of the call is all that counts.


class Matrices(NamedTuple):
    """The operands, each with a batch, rows and columns. The result's rows have no gaps."""

    kind: ExtensionJob
    result: View
    left: View
    right: View
    bias: View | None
    window: tuple[Index, ...] = ()  # As `Window` in rust/src/matmul.


def as_matrices(plan: Plan, step: Contraction) -> Matrices | None:
    """Views the operands as matrices. None where the library has to run it, or is quicker."""
    if step.window:
        return _of_convolution(plan, step, step.window)
    result, left, right, *bias = map(_as_batch, (step.result, *step.operands))
    if result.strides[2] != 1:
        result, right, left, *bias = (x.permuted((0, 2, 1)) for x in (result, left, right, *bias))
    rows, columns, depth = map(plan.hint, (*result.sizes[1:], left.sizes[2]))
    if result.strides[2] != 1 or (columns < _FEWEST_COLUMNS and rows * depth > _SMALL):
        return None
    return Matrices(ExtensionJob.MATMUL, result, left, right, bias[0] if bias else None)


def convolves(weight: Sequence[int], groups: int) -> bool:
    """Whether the kernel takes a channels-last convolution with a weight of these sizes."""
    filters, channels, *window = weight
    taps = math.prod(window)
    if not has_extension_kernel() or taps > _MOST_TAPS or not cpu_float32_is_exact():
        return False
    if channels == 1 and filters == groups:
        return filters >= _FEWEST_COLUMNS
    has_long_runs = taps * min(channels, _SHORTEST_RUN) <= _MOST_TERMS
    return has_long_runs and filters >= FEWEST_FILTERS * groups and filters % groups == 0


def _as_batch(x: View) -> View:
    missing = 3 - x.rank
    return x.restrided((1,) * missing + x.sizes, (0,) * missing + x.strides)


def _of_convolution(plan: Plan, step: Contraction, window: Sliding) -> Matrices | None:
    result, x, weight, bias, groups = step.result, step.left, step.right, step.bias, window.groups
    sizes = [size for size in weight.sizes if isinstance(size, int) and size > 0]
    if result.rank != 4 or len(sizes) != 4 or 0 in (*x.sizes, *result.sizes):
        return None
    filters, channels, *taps = sizes
    if not convolves(sizes, groups):
        return None
    # The library checks what tracing has not. The kernel itself keeps each tap inside the image.
    fits = (result.sizes[:2], x.sizes[1]) == ((x.sizes[0], filters), channels * groups)
    if not fits or (bias and bias.sizes != (filters,)) or not _has_rows_of_channels(result):
        return None
    if min(*window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        return None
    is_depthwise = channels == 1 and filters == groups
    if x.sizes[1] != 1 and x.strides[1] != 1:
        return None
    batches, columns = (1, filters) if is_depthwise else (groups, filters // groups)
    pixels, (by_filter, by_channel) = product([x.sizes[0], *result.sizes[2:]]), weight.strides[:2]
    axes = zip(x.sizes[2:], result.sizes[2:], taps, *window[:3], x.strides[2:], weight.strides[2:])
    return Matrices(
        ExtensionJob.DEPTHWISE if is_depthwise else ExtensionJob.CONVOLUTION,
        result.restrided((batches, pixels, columns), (columns, filters, 1)),
        x.restrided((batches, pixels, channels), (channels * x.strides[1], 0, x.strides[1])),
        weight.restrided(
            (batches, channels, columns), (columns * by_filter, by_channel, by_filter)
        ),
        bias
        and bias.restrided((batches, 1, columns), (columns * bias.strides[0], 0, *bias.strides)),
        (*[number for axis in axes for number in axis], x.strides[0]),
    )


def _has_rows_of_channels(image: View) -> bool:
    """Whether it lies channels-last, with no gaps."""
    step: Index = 1
    for dim in (1, 3, 2, 0):
        if image.sizes[dim] != 1 and image.strides[dim] != step:
            return False
        step *= image.sizes[dim]
    return True
