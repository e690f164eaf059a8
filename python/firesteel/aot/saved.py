"""Saves less for backward, where backward looks at only a part of what a saved tensor says."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.tensors.examples import storage_of
from ..graph.editing import ALIASES, Inserter, arguments, example
from ..graph.fake_update import FakeUpdater
from . import bits

aten = torch.ops.aten

# Their second argument gives a shape and nothing else.
POOLING_GRADIENTS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
)


class Shrinking(NamedTuple):
    shrink: Callable[[Inserter, Node], Node]
    restore: Callable[[Inserter, Node], Node]
    # Or else what is restored serves only where `reads_only_the_sign`.
    is_exact: bool = True


def shrink_saved_tensors(
    forward: GraphModule, backward: GraphModule, first_saved: int
) -> dict[int, Shrinking]:
    """Keep a ReLU's result as its mask, a dropout's mask as bits and a pool's indices narrow.

    Returns what was done to which of forward's outputs.
    """
    output = forward.graph.output_node()
    results = list(arguments(output)[0])
    held = [*forward.graph.find_nodes(op="placeholder"), *output.all_input_nodes]
    holders = Counter(storage_of(node.meta.get("val")) for node in held)
    returned = Counter(node for node in results if isinstance(node, Node))
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    shrinkable = {
        position: (saved, placeholder, shrinking)
        for position, saved in enumerate(results[first_saved:], first_saved)
        if isinstance(saved, Node)
        and returned[saved] == holders[storage_of(saved.meta.get("val"))] == 1
        and (placeholder := received.get(saved.name))
        and (shrinking := _shrinking(saved, placeholder))
    }
    if not shrinkable:
        return {}

    updater = FakeUpdater(backward)
    for position, (saved, placeholder, shrinking) in shrinkable.items():
        results[position] = small = shrinking.shrink(Inserter(output, like=saved), saved)
        small.meta = saved.meta | {"val": example(small)}
        users = list(placeholder.users)
        placeholder.meta = placeholder.meta | {"val": example(small)}
        stand_in = shrinking.restore(Inserter(min(users), like=placeholder), placeholder)
        for user in users:
            user.replace_input_with(placeholder, stand_in)
    output.args = (tuple(results),)
    updater.update()
    forward.recompile()
    backward.recompile()
    return {position: shrinking for position, (_, _, shrinking) in shrinkable.items()}


def _shrinking(saved: Node, placeholder: Node) -> Shrinking | None:
    if not (uses := list(_uses(placeholder))):
        return None
    if all(reads_only_the_sign(*use) for use in uses):
        return Shrinking(_sign, partial(Inserter.cast, dtype=example(saved).dtype), False)
    if (dim := bits.packing_dim(saved)) is not None:
        return Shrinking(partial(bits.packed, dim=dim), partial(bits.unpacked, dim=dim))
    if saved.target is operator.getitem and saved.args[1] == 1:
        (pool,) = saved.all_input_nodes
        if pool.target is aten.max_pool2d_with_indices.default:
            height, width = example(pool.all_input_nodes[0]).shape[-2:]
            for narrow in (t for t in (torch.int16, torch.int32) if _holds(t, height * width)):
                return Shrinking(
                    partial(Inserter.cast, dtype=narrow), partial(Inserter.cast, dtype=torch.int64)
                )
    return None


def _sign(insert: Inserter, node: Node) -> Node:
    # Not `> 0`: a NaN lets its gradient through.
    return insert.call(aten.logical_not.default, insert.call(aten.le.Scalar, node, 0))


def _holds(dtype: torch.dtype, count: int | torch.SymInt) -> bool:
    return statically_known_true(count <= torch.iinfo(dtype).max)


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each user, behind any aliases, and the argument that it is given."""
    for user in node.users:
        if user.target in ALIASES:
            yield from _uses(user)
        else:
            yield user, node


def reads_only_the_sign(user: Node, argument: Node) -> bool:
    is_relu = user.target is aten.threshold_backward.default and user.args[2] == 0
    only_second = [at for at, arg in enumerate(user.args) if arg is argument] == [1]
    return only_second and bool(is_relu or user.target in POOLING_GRADIENTS)
