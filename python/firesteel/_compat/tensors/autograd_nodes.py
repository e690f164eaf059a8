"""Autograd's nodes: when they were made, and where they lead."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import Node

# This thread numbers its nodes in order. One that accumulates into a leaf has the largest number.
next_node_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node
_untracked_view = torch.ops.aten._unsafe_view.default._op
_ACCUMULATE = vars(torch._C._functions)["AccumulateGrad"]

# Where a tensor's gradient arrives: a node and which of its results, or None and a leaf's `id`.
Edge = tuple[Any, int]


def nodes_since(first: int, values: Iterable[object]) -> set[Any]:
    """Find the nodes behind these values that this thread has made, from the number `first` on."""
    made = range(first, next_node_number())
    found: set[Node] = set()
    waiting: list[Node | None] = [x.grad_fn for x in values if isinstance(x, torch.Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() in made:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def edge_of(tensor: torch.Tensor) -> Edge:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # Some views lose their history once their base is updated.
        assert tensor._base is not None
        return edge_of(tensor._base)
    return (None, id(tensor)) if node is None else (node, tensor.output_nr)


def edges_behind(edge: Edge) -> list[Edge]:
    following = () if edge[0] is None else edge[0].next_functions
    return [
        (None, id(node.variable)) if type(node) is _ACCUMULATE else (node, number)
        for node, number in following
        if node is not None
    ]


def history_alone(tensor: torch.Tensor) -> torch.Tensor:
    """In a function's forward: make a tensor without memory, whose gradient goes to this one."""
    torch._C._set_grad_enabled(True)
    try:
        alias: torch.Tensor = _untracked_view(tensor, tensor.shape)
    finally:
        torch._C._set_grad_enabled(False)
    return alias.set_()  # type: ignore[call-overload]


def wanted_gradients(node: Any) -> list[int]:
    """While a function's node runs: list the inputs whose gradients this backward pass uses."""
    positions = [at for at, is_needed in enumerate(node.needs_input_grad) if is_needed]
    following = [x for x, _ in node.next_functions if x is not None]
    return [at for at, x in zip(positions, following, strict=True) if _will_run(x)]


def _will_run(node: Node) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf that `autograd.grad` was asked for.
        return True


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def swap_keeping_hooks(kept: torch.Tensor, other: torch.Tensor) -> None:
    """Swap two tensors and keep the hooks of `kept`, which `swap_tensors` alone would silence."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    tables = {name: hooks for name in names if (hooks := getattr(kept, name)) is not None}
    torch.utils.swap_tensors(kept, other)
    for name, hooks in tables.items():
        setattr(kept, name, hooks)
