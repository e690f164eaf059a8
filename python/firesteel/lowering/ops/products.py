"""Products too small for a library call."""

import torch

from ...ir.plan import View
from ..draft import Decline, Scalar
from ..numbers import require_fit
from ..op import Family, Op
from ..shapes import require_broadcast

lowers = Family()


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
