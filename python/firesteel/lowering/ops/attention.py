"""Attention on the CPU: the target's fused kernel, or for one query three loop kernels.

Those read the keys and values once, as ATen does, but start sooner and fuse with their neighbours.
"""

from typing import Any

import torch

from ..._core.index import proves_le
from ...ir.dtypes import compute_type
from ...ir.math import exp, log, where
from ...ir.plan import Argument, Ref, View
from ..dot_products import dot_product
from ..draft import Decline, Scalar
from ..fused_attention import attend
from ..op import Family, Op
from ..shapes import require_broadcast, require_sizes, typical

lowers_any = Family()


@lowers_any("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(op: Op, *args: Any, **kwargs: Any) -> Argument:
    try:
        return _without_aten(op, *args, **kwargs)
    except Decline:
        op.abandon()
        return op.call("library", op.target, *args, **kwargs)


def _without_aten(
    op: Op,
    query: View | Ref,
    key: View | Ref,
    value: View | Ref,
    dropout_p: Scalar = 0.0,
    is_causal: Scalar = False,
    *,
    attn_mask: View | Ref | None = None,
    scale: Scalar | None = None,
) -> tuple[View, View]:
    if dropout_p or not isinstance(is_causal, bool) or not isinstance(scale, int | float | None):
        raise Decline
    if isinstance(query, Ref) or isinstance(key, Ref) or isinstance(value, Ref):
        raise Decline
    if isinstance(attn_mask, Ref):
        raise Decline
    if is_causal or not _is_one_query(query, key, value, attn_mask):
        return attend(op, query, key, value, attn_mask, is_causal, scale)
    return _for_one_query(op, query, key, value, attn_mask, scale)


def _for_one_query(
    op: Op, query: View, key: View, value: View, attn_mask: View | None, scale: float | None
) -> tuple[View, View]:
    batch, heads, _, width = query.sizes
    _, shared_heads, length, _ = key.sizes
    require_sizes(op, key.sizes, (batch, shared_heads, length, width))
    require_sizes(op, value.sizes, key.sizes)
    if attn_mask is not None:
        require_broadcast(op, attn_mask.sizes, (batch, heads, 1, length))
    sizes, group = (batch, heads, length, width), heads // shared_heads
    scores = op.temporary((batch, heads, 1, length), torch.float32)
    weights = op.temporary(scores.sizes, torch.float32)

    loop = op.loop(sizes, inner=[3])
    b, h, position, column = loop.index
    product = dot_product(
        op, loop, loop.read(query), loop.load(key, [b, h // group, position, column])
    )
    loop.store(
        scores,
        product * (typical(op, width) ** -0.5 if scale is None else scale),
        [b, h, 0, position],
    )

    loop = op.loop(scores.sizes, inner=[3])
    score = loop.read(scores) if attn_mask is None else loop.read(scores) + loop.read(attn_mask)
    peak = loop.reduce("maximum", score)
    # A row with every key masked out gives zeros.
    is_empty = peak == float("-inf")
    peak = where(is_empty, 0, peak)
    weight = exp(score - peak)
    total = where(is_empty, 1, loop.sum(weight))
    loop.store(weights, weight * (1 / total))
    log_total = loop.write(peak + log(total), 1)

    loop = op.loop(sizes, inner=[2])
    b, h, position, column = loop.index
    weight = loop.load(weights, [b, h, 0, position])
    mixed = dot_product(op, loop, weight, loop.load(value, [b, h // group, position, column]))
    loop.store(op.output(0), mixed, [b, h, 0, column])
    return op.output(0), log_total


def _is_one_query(query: View, key: View, value: View, mask: View | None) -> bool:
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if not all(compute_type(x.dtype) is torch.float32 and x.rank == 4 for x in tensors):
        return False
    if {key.dtype, value.dtype} != {query.dtype}:
        return False
    if mask is not None and mask.dtype not in (query.dtype, torch.float32):
        return False
    _, heads, queries, width = query.sizes
    _, shared_heads, length, _ = key.sizes
    return (
        queries == 1
        and all(x.device.type == "cpu" for x in tensors)
        and all(isinstance(size, int) and size > 0 for size in (heads, shared_heads, width))
        and heads % shared_heads == 0
        and proves_le(1, length)
    )
