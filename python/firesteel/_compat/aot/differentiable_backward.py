"""Having AOTAutograd's node hand over a backward that creates a graph or is batched."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._dynamo.eval_frame import skip_code

from ..runtime import backward_keeps_graph
from ..tensors.autograd_nodes import running_node, wanted_gradients
from .missing_gradients import latest_function, undefined_gradients

Gradients = Sequence[Tensor | None]
Held = TypeVar("Held")

# `is_grads_batched` uses the old `vmap`, which has this key and at most so many levels.
_BATCHING = torch._C._dispatch_key_parse("VmapMode")
_LEVELS = 64


class Differentiator(Protocol[Held]):
    def before(self, args: Sequence[Any]) -> Held: ...

    def after(self, held: Held, args: Sequence[Any], saved: Sequence[Tensor]) -> None: ...

    def backward(
        self, held: Held, saved: Sequence[Tensor], wanted: Sequence[int], given: Gradients
    ) -> dict[int, Tensor | None]: ...


def hand_over_to(differentiator: Differentiator[Any]) -> None:
    """Change the function that AOTAutograd has just made, before `leave_out_unreached`."""
    function = latest_function()
    plain_forward, plain_backward = function.forward, function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)

    def forward(ctx: Any, *args: object) -> object:
        ctx.firesteel_held = held = differentiator.before(args)
        results = plain_forward(ctx, *args)
        differentiator.after(held, args, ctx.to_save or ())
        return results

    def backward(ctx: Any, *args: Any) -> object:
        if torch.is_grad_enabled() or _is_batched(args[0] if is_boxed else args):
            return differentiate(ctx, args[0] if is_boxed else args)
        if not backward_keeps_graph():
            ctx.firesteel_held = None
        return plain_backward(ctx, *args)

    @torch.compiler.disable
    def differentiate(ctx: Any, gradients: Gradients) -> Gradients:
        if _functorch.peek_interpreter_stack() is not None:
            raise RuntimeError(
                "firesteel cannot run a compiled backward inside torch.func.vmap or grad. "
                "Compile the function that calls those."
            )
        absent = undefined_gradients(ctx)
        given = [None if at in absent else x for at, x in enumerate(gradients)]
        saved = [*ctx.saved_tensors, *ctx._tensors_no_vc_check]
        ctx.firesteel_lends |= torch.is_grad_enabled()
        found = differentiator.backward(ctx.firesteel_held, saved, wanted_gradients(ctx), given)
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))

    # A compiled function may call `backward()`, and Dynamo would then trace these.
    for unwatched in (backward, _is_batched, backward_keeps_graph):
        skip_code(unwatched.__code__)
    function._backward_cls.firesteel_lends = False
    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def saved_tensors_are_lent() -> bool:
    """While a compiled backward runs: whether a derivative holds its saved tensors too."""
    return getattr(running_node(), "firesteel_lends", False)


def _is_batched(gradients: Gradients) -> bool:
    if torch._C._dispatch_tls_is_dispatch_key_included(_BATCHING):
        for gradient in gradients:
            if gradient is not None and _functorch.is_legacy_batchedtensor(gradient):
                return True
    return False


def unbatched(gradients: list[Tensor]) -> tuple[list[Tensor], int | None]:
    """Give them with their batch as a first dim, and the batch's level. None if there is none."""
    if not _is_batched(gradients):
        return gradients, None
    example = next(filter(_functorch.is_legacy_batchedtensor, gradients))
    for level in range(1, _LEVELS):
        size = len(torch._remove_batch_dim(example, level, 1, 0))
        plain = [torch._remove_batch_dim(x, level, size, 0) for x in gradients]
        if not any(map(_functorch.is_legacy_batchedtensor, plain)):
            return plain, level
    raise RuntimeError("firesteel cannot run a compiled backward on a batch of batches.")


def batched(results: Gradients, level: int | None) -> Gradients:
    if level is None:
        return results
    return [None if x is None else torch._add_batch_dim(x, 0, level) for x in results]
