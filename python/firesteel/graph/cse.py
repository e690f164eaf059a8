"""Computes equal nodes once."""

import operator
from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from .._compat.aot.partition import PLACEMENT_KEYS
from .._compat.ops.operators import is_operator, schema_of
from .metadata import storages_of


def merge_equal_nodes(graph: Graph, only: object = None) -> None:
    """Merge equal nodes. With `only`, an op, just its calls, and the graph may be a joint one."""
    exposed = _exposed_storages(graph)
    seen: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if _may_write(node):
            seen.clear()
        elif only not in (None, node.target):
            continue
        elif _is_repeatable(node) and exposed.isdisjoint(storages_of(node.meta.get("val"))):
            placement = [str(node.meta.get(key)) for key in PLACEMENT_KEYS] if only else ()
            first = seen.setdefault(_key((node.target, node.args, node.kwargs, placement)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _may_write(node: Node) -> bool:
    if is_operator(node.target):
        return schema_of(node.target).is_mutable
    return "mutation" in getattr(node.target, "__name__", "")


def _is_repeatable(node: Node) -> bool:
    if node.meta.get("unbacked_bindings"):
        return False  # Later nodes speak of the symbols that this very node defines.
    target = node.target
    return target is operator.getitem or (
        is_operator(target)
        and target.namespace in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in target.tags
    )


def _exposed_storages(graph: Graph) -> set[int | None]:
    """Find the storages that the caller gets or an op writes. A merge would make aliases there."""
    return {
        storage
        for node in graph.nodes
        if node.op == "output" or (node.op == "call_function" and _may_write(node))
        for source in node.all_input_nodes
        for storage in storages_of(source.meta.get("val"))
    }


def _key(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, _key(item)) for name, item in value.items()])
    if isinstance(value, int | float | complex):
        return repr(value).encode()  # Tells 1 from 1.0 and True, and 0.0 from -0.0.
    return value if isinstance(value, Node | str | torch.device) else id(value)
