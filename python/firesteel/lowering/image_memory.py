"""Giving a lowering its images in the order that it needs."""

from collections.abc import Sequence

import torch

from ..ir.kernel import Index
from ..ir.plan import View
from .images import Order, lies_in, strides_in
from .op import Op


def fresh(op: Op, order: Order, sizes: Sequence[Index], dtype: torch.dtype = torch.float32) -> View:
    """Allocates memory for an image."""
    return op.draft.temporary(dtype, op.device, tuple(sizes), strides_in(order, sizes))


def laid(op: Op, x: View, order: Order) -> View:
    """Returns the image, or a copy of it, with just the strides of that order."""
    if lies_in(x, order):
        return x.restrided(x.sizes, strides_in(order, x.sizes))
    return op.copy(fresh(op, order, x.sizes, x.dtype), x)
