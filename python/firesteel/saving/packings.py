"""The ways to lay a weight out anew, so that a file need hold it in one layout only."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from torch import Tensor

from .._compat.ops.onednn import packed_weight
from ..runtime import folds


def _with_strides(weight: Tensor, *strides: int) -> Tensor:
    return weight.new_empty_strided(weight.shape, strides).copy_(weight)


def _from_panels(panels: Tensor, filters: int | None = None) -> Tensor:
    return panels.movedim((-1, -2), (1, 2)).flatten(0, 1)[:filters]


# Saved files use these names, so none may go or come to mean another layout.
PACKINGS: Mapping[str, Callable[..., Tensor]] = MappingProxyType(
    {
        "strides": _with_strides,
        "panels": folds.panels,
        "from_panels": _from_panels,
        "onednn": packed_weight,
    }
)
