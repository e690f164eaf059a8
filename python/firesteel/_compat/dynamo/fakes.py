"""Fake tensors and symbolic sizes, as they pass between the pieces of one Dynamo graph."""

from typing import Any

import torch

Size = int | torch.SymInt


def canonical(size: Size) -> Any:
    """An int if the size is settled, and otherwise its sympy expression."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def hint_of(size: Size) -> Any:
    return size if isinstance(size, int) else size.node.hint


def known_contents(fake: Any) -> str | None:
    """Dynamo folds the contents of a tiny tensor that the traced code spelled out."""
    return None if fake.constant is None else repr(fake.constant.tolist())


def make_fake(
    like: Any, sizes: tuple[Size, ...], strides: tuple[Size, ...], requires_grad: bool
) -> torch.Tensor:
    """A result with storage of its own and the dtype, device and fake mode of `like`."""
    with like.fake_mode:
        result = torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)
        if requires_grad:
            # A leaf could not be updated in place.
            result = _Computed.apply(result, torch.empty((), requires_grad=True))
    return result


def channels_last_like(image: Any) -> torch.Tensor:
    _, channels, height, width = sizes = tuple(image.shape)
    strides = (height * width * channels, 1, width * channels, channels)
    with torch.enable_grad():
        return make_fake(image, sizes, strides, image.requires_grad)


def fake_view(
    base: Any, sizes: tuple[Size, ...], strides: tuple[Size, ...], offset: Size
) -> torch.Tensor:
    with base.fake_mode:
        return base.as_strided(sizes, strides, offset)


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result
