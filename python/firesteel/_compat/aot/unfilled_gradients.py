"""Keeping autograd from making zeros for a large output that has no gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from ..tensors.autograd_nodes import running_node
from .missing_gradients import latest_function


def leave_unfilled(count: int, outputs: int) -> None:
    """Change the function that AOTAutograd has just made, after `leave_out_unreached`.

    Its backward graph takes `count` gradients. While all of `outputs`, a bit for each, have none,
    it gets tensors without memory in their place.
    """
    function = latest_function()
    if function.maybe_subclass_metadata is not None:
        return
    plain_forward, plain_backward = function.forward, function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)

    def forward(ctx: Any, *args: object) -> object:
        results = plain_forward(ctx, *args)
        constant = {id(x) for x in ctx.non_differentiable or ()}
        kinds = {
            at: (x.shape, x.dtype, x.device)
            for at, x in enumerate(results)
            if isinstance(x, torch.Tensor)
            and (x.is_floating_point() or x.is_complex())
            and id(x) not in constant
        }
        if len(kinds) == count:
            ctx.firesteel_kinds = kinds
            ctx.firesteel_large = [at for bit, at in enumerate(kinds) if outputs >> bit & 1]
            ctx.register_prehook(_stop_filling)
        return results

    def backward(ctx: Any, *args: Any) -> object:
        if not vars(ctx).pop("firesteel_unfilled", False):
            return plain_backward(ctx, *args)
        ctx.set_materialize_grads(True)
        gradients = args[0] if is_boxed else list(args)
        for at, (shape, dtype, device) in ctx.firesteel_kinds.items():
            if gradients[at] is None:
                place = "meta" if at in ctx.firesteel_large else device
                gradients[at] = torch.zeros(shape, dtype=dtype, device=place)
        return plain_backward(ctx, gradients) if is_boxed else plain_backward(ctx, *gradients)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def _stop_filling(gradients: Sequence[torch.Tensor | None]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    node: Any = running_node()
    if node is not None and all(gradients[at] is None for at in node.firesteel_large):
        node.set_materialize_grads(False)
        node.firesteel_unfilled = True
