"""ATen's matmuls for quantised weights, which torchao's CPU tensors and others call."""

import torch

from ...ir.dtypes import compute_type
from ...ir.plan import View
from ..contractions import contract, widened
from ..dot_products import matrix_by_vector
from ..draft import Decline
from ..op import Family, Op
from ..own_kernels import launch
from ..shapes import contiguous, is_contiguous, require_ordered, require_sizes, typical

lowers = Family()

_GROUPS = (32, 64, 128, 256)
_OUTPUTS_A_PACK = 16


@lowers("_weight_int4pack_mm_for_cpu")
def int4_matmul(op: Op, x: View, levels: View, group: int, scales: View) -> View:
    """Multiplies by `(level - 8) * scale + zero`, with a scale and a zero for each group."""
    _require_as_in_aten(x, levels, torch.uint8, scales)
    kernel = op.runs_on.int4_kernel(scales.dtype)
    if kernel is None or group not in _GROUPS or not is_contiguous(scales):
        raise Decline
    (rows, depth), columns = x.sizes, levels.sizes[0]
    require_ordered(op, (depth, depth // group * group))
    require_ordered(op, (columns, columns // _OUTPUTS_A_PACK * _OUTPUTS_A_PACK))
    require_sizes(op, levels.sizes, (columns, depth // 2))
    require_sizes(op, scales.sizes, (depth // group, columns, 2))
    is_narrow = x.dtype is not torch.float32
    sums = op.temporary((rows, columns), torch.float32) if is_narrow else op.output()
    operands = contiguous(op, widened(op, x) if is_narrow else x), levels, scales
    offsets = [tensor.offset for tensor in operands]
    launch(op, kernel, [sums], operands, (rows, columns, depth, group, *offsets))
    return op.copy(op.output(), sums) if is_narrow else sums


@lowers("_weight_int8pack_mm")
def int8_matmul(op: Op, x: View, levels: View, scales: View) -> View:
    """Sums in float32, and rounds once after multiplying by each output's scale."""
    _require_as_in_aten(x, levels, torch.int8, scales)
    (rows, depth), columns = x.sizes, levels.sizes[0]
    if rows != 1 and not op.runs_on.widens_matmul(levels.dtype, typical(op, rows)):
        raise Decline
    require_sizes(op, levels.sizes, (columns, depth))
    require_sizes(op, scales.sizes, (columns,))
    sums, weight = op.temporary((rows, columns), torch.float32), levels.permuted((1, 0))
    if rows == 1:
        matrix_by_vector(op, sums, x, weight)
    else:
        contract(op, sums, widened(op, x), widened(op, weight), None)
    loop = op.loop()
    return loop.write(loop.read(sums) * loop.read(scales))


def _require_as_in_aten(x: View, levels: View, level_type: torch.dtype, scales: View) -> None:
    """Declines what ATen refuses, so that it words the error."""
    if compute_type(x.dtype) is not torch.float32 or x.rank != 2 or levels.rank != 2:
        raise Decline
    if levels.dtype is not level_type or scales.dtype is not x.dtype:
        raise Decline
    if not is_contiguous(x) or not is_contiguous(levels) or 0 in (*x.sizes, *levels.sizes):
        raise Decline
    if any(tensor.device != x.device for tensor in (levels, scales)):
        raise Decline
