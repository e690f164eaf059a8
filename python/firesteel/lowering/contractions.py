"""Writing matmuls and convolutions into the plan."""

import torch

from ..ir.layout import contiguous_strides
from ..ir.plan import Contraction, Sliding, View
from ..runtime.program import CompiledKernel
from .op import Op
from .own_kernels import launch
from .shapes import contiguous, require_sizes, typical


def contract(
    op: Op, result: View, left: View, right: View, bias: View | None, window: Sliding | None = None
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


def multiply_bytes(op: Op, kernel: CompiledKernel, result: View, left: View, right: View) -> View:
    """Launches a target's matmul of int8, as `rust/src/matmul/int8.rs` reads it."""
    (rows, depth), columns = left.sizes, contiguous(op, right.permuted((1, 0)))
    require_sizes(op, columns.sizes, (result.sizes[1], depth))
    operands = op.copy(op.temporary(left.sizes, torch.int16), left), columns
    launch(op, kernel, [result], operands, (rows, result.sizes[1], depth, columns.offset))
    return result
