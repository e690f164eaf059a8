"""Saves less for backward, where backward looks at only a part of what a saved tensor says."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.tensors.examples import storage_of
from ..graph.editing import ALIASES
from ..graph.fake_update import FakeUpdater
from ..graph.strides import call_on

aten = torch.ops.aten

# Their second argument gives a shape and nothing else.
_POOLING_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
)


def shrink_saved_tensors(forward: GraphModule, backward: GraphModule, first_saved: int) -> None:
    """A ReLU's result becomes its mask, and a pool's indices take a narrow type."""
    output = forward.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    held = [*forward.graph.find_nodes(op="placeholder"), *output.all_input_nodes]
    holders = Counter(storage_of(node.meta.get("val")) for node in held)
    returned = Counter(node for node in results if isinstance(node, Node))
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    shrinkable = {
        position: (saved, placeholder, dtype)
        for position, saved in enumerate(results[first_saved:], first_saved)
        if isinstance(saved, Node)
        and returned[saved] == holders[storage_of(saved.meta.get("val"))] == 1
        and (placeholder := received.get(saved.name))
        and (dtype := _smaller_type(saved, placeholder))
    }
    if not shrinkable:
        return

    updater = FakeUpdater(forward)
    with forward.graph.inserting_before(output):
        for position, (saved, _, dtype) in shrinkable.items():
            if dtype is torch.bool:
                # Not `> 0`: a NaN lets its gradient through.
                small = call_on(aten.logical_not.default, call_on(aten.le.Scalar, saved, 0))
            else:
                small = call_on(aten._to_copy.default, saved, dtype=dtype)
            small.meta = saved.meta | {"val": None}
            results[position] = small
    output.args = (tuple(results),)
    updater.update()

    updater = FakeUpdater(backward)
    for position, (_, placeholder, _) in shrinkable.items():
        users, dtype = list(placeholder.users), placeholder.meta["val"].dtype
        with backward.graph.inserting_before(min(users)):
            stand_in = call_on(aten._to_copy.default, placeholder, dtype=dtype)
        for user in users:
            user.replace_input_with(placeholder, stand_in)
        placeholder.meta["val"] = results[position].meta["val"]
    updater.update()
    forward.recompile()
    backward.recompile()


def _smaller_type(saved: Node, placeholder: Node) -> torch.dtype | None:
    uses = list(_uses(placeholder))
    if uses and all(_reads_only_the_sign(*use) for use in uses):
        return torch.bool
    if uses and saved.target is operator.getitem and saved.args[1] == 1:
        (pool,) = saved.all_input_nodes
        if pool.target is aten.max_pool2d_with_indices.default:
            height, width = pool.all_input_nodes[0].meta["val"].shape[-2:]
            fits = (t for t in (torch.int16, torch.int32) if _holds(t, height * width))
            return next(fits, None)
    return None


def _holds(dtype: torch.dtype, count: int | torch.SymInt) -> bool:
    return statically_known_true(count <= torch.iinfo(dtype).max)


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each user, behind any aliases, and the argument that it is given."""
    for user in node.users:
        if user.target in ALIASES:
            yield from _uses(user)
        else:
            yield user, node


def _reads_only_the_sign(user: Node, argument: Node) -> bool:
    is_relu = user.target is aten.threshold_backward.default and user.args[2] == 0
    only_second = [at for at, arg in enumerate(user.args) if arg is argument] == [1]
    return only_second and bool(is_relu or user.target in _POOLING_GRADIENTS)
