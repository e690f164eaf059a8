"""Writing matmuls and convolutions into the plan."""

import torch

from ..ir.layout import contiguous_strides
from ..ir.plan import Contraction, Sliding, View
from .draft import Decline
from .op import Op
from .shapes import typical

# A product of two int8 has 14 bits, and a float32 holds 24.
_EXACT_TERMS, _FEWEST_TERMS = 1 << 10, 64
_MOST_PARTIAL_SUMS = 1 << 26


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


def multiply_bytes(op: Op, result: View, left: View, right: View) -> View:
    """Emits a matmul of int8 as float32 ones, over so few terms each that their sums are exact."""
    (rows, depth), columns = left.sizes, right.sizes[1]
    if not isinstance(depth, int) or not op.runs_on.widens_matmul(left.dtype, typical(op, rows)):
        raise Decline
    terms = next((n for n in range(min(depth, _EXACT_TERMS), 0, -1) if depth % n == 0), 0)
    if not terms or terms < min(depth, _FEWEST_TERMS):
        raise Decline
    count = depth // terms
    if count > 1 and count * typical(op, result.numel) > _MOST_PARTIAL_SUMS:
        raise Decline
    a, b = widened(op, left), widened(op, right)
    a = a.restrided((count, rows, terms), (terms * a.strides[1], *a.strides))
    b = b.restrided((count, terms, columns), (terms * b.strides[0], *b.strides))
    sums = contract(op, op.temporary((count, rows, columns), torch.float32), a, b, None)
    loop = op.loop(sums.sizes, inner=[0])
    loop.store(result, loop.sum(loop.read(sums).to(result.dtype)))
    return result
