"""What surrounds the flash kernel when it stands in for attention that was written by hand."""

import math

import torch
from torch import Tensor

# A score that lies this far below a row's total has no weight, even in float64.
_NEGLIGIBLE = 50.0
# A bias below `-_HIDING` hides any score that is smaller than `_LARGE`.
_HIDING = 1e32
_LARGE = 1e28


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
    is_sure = (totals != 0) & (totals > max(fill + _NEGLIGIBLE, -2 * _LARGE)) & (totals < math.inf)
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
