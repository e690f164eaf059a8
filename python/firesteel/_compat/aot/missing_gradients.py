"""Having AOTAutograd's node give `None` for an input that only unused outputs depend on.

Autograd fills in zeros before it calls the node, so a hook has to note which gradients were
missing. Compiled autograd does not call the node's `backward`, and keeps the zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd.function import BackwardCFunction

from ..internals import missing
from ..tensors.autograd_nodes import running_node
from ..tensors.examples import inner_values, plain_tensors


def missing_gradients() -> int:
    """While a compiled backward runs: a bit for each of its outputs that has no gradient."""
    return getattr(running_node(), "firesteel_missing", 0)


def undefined_gradients(node: Any) -> set[int]:
    """While it runs: which of the gradients that it was called with only stand in for none."""
    return {at for at, is_undefined in enumerate(node.firesteel_absent or ()) if is_undefined}


def latest_function() -> Any:
    """Find the `autograd.Function` that AOTAutograd has just made."""
    made = reversed(torch.autograd.Function.__subclasses__())
    function = next((x for x in made if x.__name__ == "CompiledFunction"), None)
    return function or missing("AOTAutograd's class CompiledFunction")


def leave_out_unreached(count: int, sources: Sequence[int]) -> None:
    """Change the function that AOTAutograd has just made.

    Its backward graph takes `count` gradients, and `sources` has the bits of each result's.
    """
    function = latest_function()
    plain_forward, plain_backward = function.forward, function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)
    if recipes := getattr(function.maybe_subclass_metadata, "grad_input_metas", None):
        sources = [sources[_first_part(recipe)] for recipe in recipes]

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.register_prehook(_note_undefined)
        ctx.firesteel_hooks = [
            hooks for x in args if (hooks := getattr(x, "_backward_hooks", None))
        ]
        return plain_forward(ctx, *args)

    def backward(ctx: Any, *args: Any) -> Any:
        ctx.firesteel_absent = undefined = vars(ctx).pop("firesteel_undefined", None)
        if undefined is None:
            ctx.firesteel_missing = 0
            return plain_backward(ctx, *args)
        ctx.firesteel_missing = absent = _as_bits(undefined, args[0] if is_boxed else args, count)
        if all(undefined):
            results = [None] * len(ctx.needs_input_grad)
            unreached = [True] * len(results)
        else:
            results = plain_backward(ctx, *args)
            unreached = [not bits & ~absent for bits in sources]
            if not any(unreached):
                return results
        for hooks in ctx.firesteel_hooks:
            _spare_from_none(hooks)
        for node in _nodes_ahead(ctx, unreached):
            if isinstance(node, BackwardCFunction):
                _skip_without_gradients(node)
            elif hooks := getattr(getattr(node, "variable", None), "_backward_hooks", None):
                _spare_from_none(hooks)
        return tuple(None if is_left_out else x for x, is_left_out in zip(results, unreached))

    skip_code(backward.__code__)
    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def _note_undefined(gradients: Sequence[torch.Tensor | None]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    undefined = [gradient is None for gradient in gradients]
    if any(undefined) and (node := running_node()) is not None:
        vars(node)["firesteel_undefined"] = undefined


def _as_bits(undefined: Sequence[bool], filled: Sequence[Any], count: int) -> int:
    """An output that is not differentiable stays `None`, and the graph has no input for it."""
    parts = [
        is_undefined
        for is_undefined, gradient in zip(undefined, filled)
        if gradient is not None
        for part in plain_tensors(gradient)
        if inner_values(part) is None
    ]
    return sum(part << at for at, part in enumerate(parts)) if len(parts) == count else 0


def _first_part(recipe: Any) -> int:
    is_plain = hasattr(recipe, "unwrapped_idx")
    return recipe.unwrapped_idx if is_plain else recipe.flat_tensor_start_idx


class _UnlessNone:
    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self.__wrapped__ = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self.__wrapped__(gradient)


def _nodes_ahead(node: Any, unreached: Sequence[bool]) -> Iterator[Any]:
    """Those behind these inputs, as far as the next compiled nodes."""
    following = [x for x, _ in node.next_functions if x is not None]
    waiting = [*compress(following, compress(unreached, node.needs_input_grad))]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen or hasattr(node, "firesteel_hooks"):
            continue
        seen.add(node)
        waiting += [x for x, _ in node.next_functions]
        yield node


def _skip_without_gradients(node: Any) -> None:
    """Autograd would give a user's function zeros, where in eager it does not get to it."""
    if "firesteel_skips" not in vars(node):
        node.firesteel_skips = True
        node.register_prehook(_hide_backward_if_unreached)


def _hide_backward_if_unreached(gradients: Sequence[torch.Tensor | None]) -> None:
    node: Any = running_node()
    nothing = (None,) * len(node.needs_input_grad)
    # Autograd looks up one of these on the node, and an instance's own comes first.
    for name in ("apply", "apply_boxed"):
        if all(gradient is None for gradient in gradients):
            vars(node)[name] = lambda *filled: nothing
        else:
            vars(node).pop(name, None)


def _spare_from_none(hooks: dict[int, Any]) -> None:
    """Autograd would call them with `None`, where in eager it does not get to them."""
    for key, hook in list(hooks.items()):
        # torch's own expect that, and some count their calls.
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not isinstance(hook, _UnlessNone) and not home.startswith("torch."):
            hooks[key] = _UnlessNone(hook)
