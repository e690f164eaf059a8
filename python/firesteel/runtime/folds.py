"""What frozen weights are turned into."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .tensors import empty_huge


def batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    dim: int,
    gain: Tensor | None,
    offset: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Folds a norm into a layer's weight and bias. `dim` has the weight's outputs."""
    scale = (1 if gain is None else gain) / (variance + eps).sqrt()
    shift = (-mean if bias is None else bias - mean) * scale
    along_outputs = [-1 if d == dim else 1 for d in range(weight.dim())]
    return weight * scale.view(along_outputs), shift if offset is None else shift + offset


def joined_columns(weights: Sequence[Tensor]) -> Tensor:
    """Puts matrices side by side, with each column contiguous."""
    return torch.cat([weight.t() for weight in weights]).contiguous().t()


def panels(filters: Tensor, width: int) -> Tensor:
    """Lays filters out as [filter // width, *window, channel, filter % width].

    The last panel is filled up with zeros. A linear layer's filters have no window.
    """
    if missing := -len(filters) % width:
        filters = torch.cat([filters, filters.new_zeros(missing, *filters.shape[1:])])
    turned = filters.unflatten(0, (-1, width)).movedim((2, 1), (-2, -1))
    return empty_huge((turned.numel(),), (1,), turned.dtype).view(turned.shape).copy_(turned)
