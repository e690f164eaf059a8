"""The two operators that a graph holds in the place of attention that was written by hand.

Their meaning is spelt out here, and each target has a quicker way. Tensors have four dims. A float
mask is added to the scores, and a bool one puts `fill` where it equals `fills_on`. Scores have the
type `scaled` from the scale on, and `masked` from the mask on.
"""

from typing import Any

import torch
from torch import Tensor

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, float fill, bool fills_on, "
    "ScalarType scaled, ScalarType masked"
)
_Type = torch.dtype | None


def as_written(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    fill: float,
    fills_on: bool,
    scaled: _Type = None,
    masked: _Type = None,
) -> tuple[Tensor, Tensor]:
    """Gives the result and the scores."""
    scores = ((query @ key.mT).to(scaled) * scale).to(masked)
    if mask is not None and mask.dtype is torch.bool:
        scores = torch.where(
            mask == fills_on, scores.new_full((), fill, dtype=torch.double), scores
        )
    elif mask is not None:
        scores = scores + mask
    return scores.softmax(-1).to(value.dtype) @ value, scores


def gradients_as_written(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    fill: float,
    fills_on: bool,
    *types: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = as_written(query, key, value, mask, scale, fill, fills_on, *types)[1].softmax(-1)
    through = grad @ value.mT
    through = weights * (through - (through * weights).sum(-1, keepdim=True))
    if mask is not None and mask.dtype is torch.bool:
        through = through.masked_fill(mask == fills_on, 0)
    through = (through * scale).to(query.dtype)
    return through @ key, through.mT @ query, weights.to(grad.dtype).mT @ grad


def heads_like(x: Tensor, width: int) -> Tensor:
    """Allocates a result. Its heads lie side by side, as the matmul that comes next wants them."""
    return x.new_empty(x.size(0), x.size(2), x.size(1), width).transpose(1, 2)


def _results(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> tuple[Tensor, ...]:
    """A row's weights are `exp(score - peak) * factor`, and these two follow the result."""
    wide = torch.promote_types(query.dtype, torch.float32)
    peak, factor = (query.new_empty(query.shape[:3], dtype=wide) for _ in range(2))
    return heads_like(query, value.size(3)), peak, factor


def _gradients(*args: Tensor) -> tuple[Tensor, ...]:
    return tuple(heads_like(x, x.size(3)) for x in args[4:7])


def _forward(*args: Any) -> tuple[Tensor, ...]:
    (result, peak, factor), (mixed, scores) = _results(*args), as_written(*args)
    peak.copy_(scores.amax(-1))
    return result.copy_(mixed), peak, factor.copy_(1 / (scores - peak[..., None]).exp().sum(-1))


def _backward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(map(Tensor.copy_, _gradients(*args), gradients_as_written(args[0], *args[4:])))


_SAVED = "Tensor grad, Tensor result, Tensor peak, Tensor factor"
for _name, _parameters, _kernel, _shapes in (
    ("firesteel::attention", _OPERANDS, _forward, _results),
    ("firesteel::attention_backward", f"{_SAVED}, {_OPERANDS}", _backward, _gradients),
):
    torch.library.define(_name, f"({_parameters}) -> (Tensor, Tensor, Tensor)")
    torch.library.impl(_name, "CompositeExplicitAutograd", _kernel)
    torch.library.impl(_name, "Meta", _shapes)

ATTENTION = torch.ops.firesteel.attention.default
ATTENTION_BACKWARD = torch.ops.firesteel.attention_backward.default
