"""`scaled_dot_product_attention` as one call of a target's own kernel."""

import torch

from .._core.index import proves_le
from ..ir.attention import PlainAttention
from ..ir.dtypes import NARROW_FLOATS
from ..ir.plan import Call, View
from .contractions import widened
from .draft import Decline
from .op import Op
from .shapes import require_broadcast, require_sizes, typical


def attend(
    op: Op,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[View, View]:
    """Gives the result, and the log of each row's total, as ATen's backward takes it."""
    tensors, dtype = (query, key, value), query.dtype
    if not all(x.dtype is dtype and x.rank == 4 for x in tensors):
        raise Decline
    (batch, heads, rows, width), (_, shared_heads, length, _) = query.sizes, key.sizes
    is_widened = dtype in NARROW_FLOATS and op.runs_on.widens_matmul(dtype, typical(op, rows))
    if not (dtype is torch.float32 or is_widened) or not op.runs_on.attends_plainly():
        raise Decline
    if not all(proves_le(1, size) for x in tensors for size in x.sizes):
        raise Decline
    if not all(isinstance(n, int) for n in (heads, shared_heads, width)) or heads % shared_heads:
        raise Decline
    result = op.output(0)
    if mask is not None and (mask.rank not in (2, 4) or mask.dtype not in (dtype, torch.float32)):
        raise Decline
    if mask is not None:
        require_broadcast(op, mask.sizes, (batch, heads, rows, length))
    require_sizes(op, key.sizes, (batch, shared_heads, length, width))
    require_sizes(op, value.sizes, key.sizes)

    if is_widened:
        query, key, value = (widened(op, x) for x in tensors)
    is_direct = not is_widened and result.strides[-1] == 1
    out = result if is_direct else op.temporary(result.sizes, torch.float32)
    totals = op.temporary((batch, heads, rows), torch.float32)
    target = PlainAttention(typical(op, width) ** -0.5 if scale is None else scale, is_causal)
    args, written = (query, key, value, out, totals, mask), frozenset({out.buffer, totals.buffer})
    op.emit(Call(target, args, {}, None, "library", str(op.target), written, True, (op.node.name,)))
    return result if is_direct else op.copy(result, out), op.copy(op.output(1), totals)
