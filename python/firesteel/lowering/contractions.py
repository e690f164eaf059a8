"""Writing matmuls and convolutions into the plan."""

import torch

from ..ir.layout import contiguous_strides
from ..ir.plan import Contraction, View, Window
from .op import Op
from .shapes import typical


def contract(
    op: Op, result: View, left: View, right: View, bias: View | None, window: Window | None = None
) -> View:
    """Emits the contraction that fills `result`."""
    op.emit(Contraction(result, left, right, bias, window, origins=(op.node.name,)))
    return result


def multiply(op: Op, result: View, left: View, right: View, bias: View | None) -> View:
    """Emits a matmul, in float32 if the target is quicker so. The conversions fuse like any op."""
    if not op.runs_on.widens_matmul(result.dtype, typical(op, result.sizes[-2])):
        return contract(op, result, left, right, bias)
    sums = op.draft.temporary(torch.float32, result.device, result.sizes, result.strides)
    contract(op, sums, widened(op, left), widened(op, right), bias and widened(op, bias))
    return op.copy(result, sums)


def widened(op: Op, x: View) -> View:
    """Copies a tensor to float32, by rows or by columns as it lies. What is broadcast stays so."""
    order = list(range(x.rank))
    if x.rank > 1 and x.strides[-2] == 1 and x.strides[-1] != 1:
        order[-2:] = order[-1], order[-2]
    x = x.permuted(order)
    sizes = tuple(
        [1 if stride == 0 and size != 0 else size for size, stride in zip(x.sizes, x.strides)]
    )
    wide = op.draft.temporary(torch.float32, x.device, sizes, contiguous_strides(sizes))
    op.copy(wide, x.restrided(sizes, x.strides))
    strides = [0 if old == 0 else new for old, new in zip(x.strides, wide.strides)]
    return wide.restrided(x.sizes, strides).permuted(order)
