"""Fake tensors and symbolic sizes, as they pass between the pieces of one Dynamo graph."""

from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from ..tensors.examples import example_of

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


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result


def backend_input(node: fx.Node) -> Any:
    """What a backend gets as the example for this node."""
    value = example_of(node)
    argument = node.meta.get("grapharg")
    if argument is not None and (argument.pass_arg_as_tensor or not argument.is_tensor):
        return argument.example
    if isinstance(value, torch.Tensor):
        mode = TracingContext.get().fake_mode
        assert mode is not None
        return mode.from_tensor(value)
    return value
