"""Attention written by hand, on the CPU: the flash kernel, and the rows that it gets wrong.

`attend` and `attend_backward` stand in for the operators of `attention_ops`.
"""

import math

import torch
from torch import Tensor

from .attention_ops import as_written, gradients_as_written, heads_like

# A score that lies this far below a row's total has no weight, even in float64.
_NEGLIGIBLE = 50.0
# A bias below `-_HIDING` hides any score that is smaller than `_LARGE`.
_HIDING = 1e32
_LARGE = 1e28
# Backward takes weights from a row's total, whose rounding shows past this.
_COARSE = 256.0

aten = torch.ops.aten


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    fill: float,
    fills_on: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    heads = _with_dense_rows(query, key, value)
    bias = _as_bias(mask, fills_on, query.dtype)
    is_causal = bias is not None and hides_later_keys(bias, query, key, value, scale)
    result, totals = aten._scaled_dot_product_flash_attention_for_cpu(
        *heads, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    result = redo_doubtful_rows(result, totals, query, key, value, scale, mask, fill, fills_on)
    return _as_promised(result), totals.contiguous(), totals.new_ones(totals.shape)


def attend_backward(
    grad: Tensor,
    result: Tensor,
    totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    fill: float,
    fills_on: bool,
) -> tuple[Tensor, ...]:
    """Has the kernel skip the doubtful rows, and adds their part by hand.

    A head with a gradient that is not finite is all done by hand, to tell NaN from infinity.
    """
    doubtful = ~_is_sure(totals, fill) | (totals.abs() > _COARSE)
    bias = _as_bias(mask, fills_on, query.dtype)
    is_causal = bias is not None and hides_later_keys(bias, query, key, value, scale)
    tensors = _with_dense_rows(grad, query, key, value, result)
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors,
        totals.masked_fill(doubtful, math.inf),
        0.0,
        is_causal,
        attn_mask=bias,
        scale=scale,
    )
    spoiled = ~torch.stack([x.sum((2, 3)) for x in gradients]).isfinite().all(0)
    for x in gradients if spoiled.any() else ():
        x[spoiled] = 0
    doubtful[spoiled] = True
    for batch, head in doubtful.any(-1).nonzero().tolist():
        rows = doubtful[batch, head]
        own = _of_rows((batch, head, rows), query, key, value, mask)
        parts = gradients_as_written(grad[batch, head, rows], *own, scale, fill, fills_on)
        gradients[0][batch, head, rows] = parts[0]
        gradients[1][batch, head] += parts[1]
        gradients[2][batch, head] += parts[2]
    return tuple(map(_as_promised, gradients))


def _with_dense_rows(*tensors: Tensor) -> list[Tensor]:
    """The kernel hands rows to BLAS, so they are contiguous and do not overlap."""
    return [x if x.stride(3) == 1 and x.stride(2) >= x.size(3) else x.contiguous() for x in tensors]


def _as_bias(mask: Tensor | None, fills_on: bool, dtype: torch.dtype) -> Tensor | None:
    if mask is not None and mask.dtype is torch.bool:
        hidden, shown = (mask.new_full((), x, dtype=dtype) for x in (-math.inf, 0))
        mask = torch.where(mask, hidden, shown) if fills_on else torch.where(mask, shown, hidden)
    return mask if mask is None or mask.stride(3) == 1 else mask.contiguous()


def _as_promised(x: Tensor) -> Tensor:
    promised = heads_like(x, x.size(3))
    return x if x.stride() == promised.stride() else promised.copy_(x)


def hides_later_keys(bias: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> bool:
    """Says whether the kernel may skip all above the diagonal, which is up to half its work.

    It may not if a NaN or an infinity there would reach the result.
    """
    if bias.shape[2:] != (query.size(2), key.size(2)) or not bias[0, 0, 0, -1] < -_HIDING:
        return False
    queries, keys, values = (torch.linalg.vector_norm(x).item() for x in (query, key, value))
    is_bounded = queries * keys * max(scale, 1) < _LARGE and math.isfinite(values)
    return is_bounded and not (bias < -_HIDING).logical_not_().triu_(1).any()


def redo_doubtful_rows(
    result: Tensor,
    totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None,
    fill: float,
    fills_on: bool,
) -> Tensor:
    """Computes by hand the rows for which the kernel may differ from `softmax`.

    `totals` has the logsumexp of each row's scores. It is 0 for a row that is all masked, which the
    kernel makes zeros and `softmax` does not. It is NaN if a score was, even one that `fill` would
    have replaced. And near a finite `fill`, or a bias that hides, masked scores have some weight.
    """
    doubtful = ~_is_sure(totals, fill)
    for batch, head in doubtful.any(-1).nonzero().tolist():
        place = batch, head, doubtful[batch, head]
        own = _of_rows(place, query, key, value, mask)
        result[place] = as_written(*own, scale, fill, fills_on)[0]
    return result


def _is_sure(totals: Tensor, fill: float) -> Tensor:
    return (totals != 0) & (totals > max(fill + _NEGLIGIBLE, -2 * _LARGE)) & (totals < math.inf)


def _of_rows(
    place: tuple[int, int, Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Picks the operands of some rows of one head."""
    own = None if mask is None else mask.expand(*query.shape[:3], key.size(2))[place]
    return query[place], key[place[:2]], value[place[:2]], own
