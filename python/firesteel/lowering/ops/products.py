"""Products too small for a library call."""

import torch
from torch.fx import Node

from ...ir.dtypes import compute_type
from ...ir.math import fma
from ...ir.plan import View
from ...ir.value import Value
from ..draft import Decline, Scalar
from ..loop import Loop
from ..numbers import require_fit
from ..op import Family, Op
from ..shapes import require_broadcast

lowers = Family()

_LOOPED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@lowers("addr")
def add_outer_product(
    op: Op, x: View, column: View, row: View, *, beta: Scalar = 1, alpha: Scalar = 1
) -> View:
    dtype = op.output().dtype
    if dtype is torch.bool or not isinstance(beta, int | float):
        raise Decline
    require_fit(op, alpha, dtype)
    require_fit(op, beta, dtype)
    require_broadcast(op, x.sizes, op.output().sizes)
    loop = op.loop()
    product = loop.read(alpha, dtype) * loop.read_along(column, 0).rounded(dtype)
    product = product * loop.read(row, dtype)
    # With a `beta` of zero, NaN in `x` is ignored.
    return loop.write(product if beta == 0 else loop.read(x, dtype) * beta + product)


@lowers("linalg_cross")
def cross(op: Op, a: View, b: View, *, dim: int = -1) -> View:
    result = op.output()
    if a.dtype is not b.dtype or a.dtype is torch.bool:
        raise Decline
    loop = op.loop(result.narrowed(dim, 0, 1).sizes)
    left, right = ([loop.read(x.narrowed(dim, at, 1)) for at in range(3)] for x in (a, b))
    for at in range(3):
        value = left[at - 2] * right[at - 1] - left[at - 1] * right[at - 2]
        loop.store(result.narrowed(dim, at, 1), value)
    return result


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
