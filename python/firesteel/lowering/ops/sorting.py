"""Sorting, by the target's own kernel."""

import torch

from ...ir.dtypes import compute_type
from ...ir.plan import View, product
from ..draft import Decline
from ..op import Family, Op
from ..own_kernels import launch
from ..shapes import contiguous, is_contiguous, require_ordered

lowers = Family()

_LONGEST_ROW = 1 << 32


@lowers("sort.default", "sort.stable")
def sort(
    op: Op, x: View, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[View, View]:
    """It is always stable. As in `rust/src/matmul/sort.rs`, rows are contiguous float32."""
    is_float = x.dtype.is_floating_point and compute_type(x.dtype) is torch.float32
    if not is_float or x.rank == 0 or (kernel := op.runs_on.sort_kernel()) is None:
        raise Decline
    require_ordered(op, (x.sizes[dim], _LONGEST_ROW))
    order = [*[d for d in range(x.rank) if d != dim % x.rank], dim % x.rank]
    x, results = x.permuted(order), [op.output(at).permuted(order) for at in range(2)]
    rows = (
        contiguous(op, x)
        if x.dtype is torch.float32
        else op.copy(op.temporary(x.sizes, torch.float32), x)
    )
    written = [
        result if result.dtype is dtype and is_contiguous(result) else op.temporary(x.sizes, dtype)
        for result, dtype in zip(results, (torch.float32, torch.int64))
    ]
    numbers = rows.offset, product(x.sizes[:-1]), x.sizes[-1], int(descending)
    launch(op, kernel, written, [rows], numbers)
    for result, source in zip(results, written):
        if source is not result:
            op.copy(result, source)
    return op.output(0), op.output(1)
