"""Matmuls with one row or one column, as reductions."""

import torch
from torch.fx import Node

from ..ir.dtypes import compute_type
from ..ir.math import fma
from ..ir.plan import View
from ..ir.value import Value
from .loop import Loop
from .op import Op

_LOOPED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_matrix_by_vector(node: Node) -> bool:
    """Whether a matmul has one row or one column, as in decoding."""
    result = node.meta["val"]
    if result.dtype not in _LOOPED_TYPES or node.kwargs:
        return False
    is_uniform = all(source.meta["val"].dtype is result.dtype for source in node.all_input_nodes)
    return is_uniform and any(type(size) is int and size == 1 for size in result.shape[-2:])


def matrix_by_vector(op: Op, result: View, *operands: View) -> View:
    """Lowers it as a reduction, which can fuse, and is as quick: each element is used once."""
    *bias, left, right = operands
    loop = op.loop((*result.sizes, left.sizes[-1]), inner=[-1])
    *batch, row, column, term = loop.index
    factors = loop.load(left, [*batch, row, term]), loop.load(right, [*batch, term, column])
    total = dot_product(op, loop, *[x.to(compute_type(result.dtype)) for x in factors])
    for addend in bias:
        total += loop.read(addend.restrided((*addend.sizes, 1), (*addend.strides, 0)))
    loop.store(result, total)
    return result


def dot_product(op: Op, loop: Loop, a: Value, b: Value) -> Value:
    """Sums products along the row. As in a matmul, they need not be rounded first."""
    fuses = op.runs_on.fuses_dot_products and a.dtype is torch.float32
    return loop.sum(fma(a, b, -0.0) if fuses else a * b)
