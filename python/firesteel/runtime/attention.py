"""Keeps the results of hand-written attention where the flash kernel's would differ."""

import math

import torch
from torch import Tensor

# A score that lies this far below a row's total has no weight, even in float64.
_NEGLIGIBLE = 50.0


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
    """`totals` has the logsumexp of each row's scores, which tells the rows to compute by hand.

    It is 0 for a row that is all masked, which the kernel makes zeros and `softmax` does not. It is
    NaN if a score was, even one that `fill` would have replaced. And near a finite `fill`, masked
    scores have some weight.
    """
    is_sure = (totals != 0) & (totals > fill + _NEGLIGIBLE) & (totals < math.inf)
    if is_sure.all():
        return result
    for batch, head in (~is_sure).any(-1).nonzero().tolist():
        rows = ~is_sure[batch, head]
        scores = query[batch, head, rows] @ key[batch, head].T * scale
        if mask is not None:
            own = mask.expand(*totals.shape, key.size(2))[batch, head, rows]
            is_bias = mask.dtype is not torch.bool
            scores = scores + own if is_bias else scores.masked_fill(own == fills_on, fill)
        result[batch, head, rows] = scores.softmax(-1) @ value[batch, head]
    return result
