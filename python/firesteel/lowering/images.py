"""Batches of images in memory: their dims are batch, channel, height and width."""

from collections.abc import Sequence
from typing import TypeGuard

import torch

from .._compat.tensors.examples import example_size
from .._core.index import maximum
from ..ir.kernel import Index
from ..ir.plan import View

# The dims, from the largest stride to the smallest.
Order = tuple[int, ...]
CONTIGUOUS: Order = (0, 1, 2, 3)
CHANNELS_LAST: Order = (0, 2, 3, 1)
CHANNELS_FIRST: Order = (1, 0, 2, 3)


def strides_in(order: Order, sizes: Sequence[Index]) -> tuple[Index, ...]:
    strides: list[Index] = [1] * len(sizes)
    for outer, inner in zip(order[-2::-1], order[::-1]):
        strides[outer] = strides[inner] * maximum(sizes[inner], 1)
    return tuple(strides)


def _same_strides(sizes: Sequence[Index], a: Sequence[Index], b: Sequence[Index]) -> bool:
    return all(size == 1 or one == other for size, one, other in zip(sizes, a, b))


def is_for_cudnn(example: torch.Tensor) -> bool:
    return example.device.type != "cpu"


def is_image(example: object) -> TypeGuard[torch.Tensor]:
    """Whether it is one for which the place of the channels makes a difference."""
    if not isinstance(example, torch.Tensor) or example.dim() != 4 or example.is_nested:
        return False
    batch, channels, height, width = map(example_size, example.shape)
    return example.layout is torch.strided and batch > 0 and channels > 1 and height * width > 1


def order_of(example: object) -> Order | None:
    """Finds a traced image's order, at the example's sizes. None for any other layout or value."""
    if not is_image(example):
        return None
    sizes, strides = ([*map(example_size, each)] for each in (example.shape, example.stride()))
    orders = (CONTIGUOUS, CHANNELS_LAST)
    return next((o for o in orders if _same_strides(sizes, strides, strides_in(o, sizes))), None)


def lies_in(x: View, order: Order) -> bool:
    return _same_strides(x.sizes, x.strides, strides_in(order, x.sizes))
