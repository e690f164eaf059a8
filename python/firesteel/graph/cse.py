"""Computes equal nodes once."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from .._compat.operators import is_operator, schema_of

_UNSAFE_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def merge_equal_nodes(graph: Graph) -> None:
    exposed = _exposed_nodes(graph)
    seen: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if _may_write(node):
            seen.clear()
        elif _is_repeatable(node) and node not in exposed:
            first = seen.setdefault(_key((node.target, node.args, node.kwargs)), node)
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


def _exposed_nodes(graph: Graph) -> set[Node]:
    """Those whose memory the caller gets or an op writes. Merging two would make them alias."""
    exposed: set[Node] = set()
    for node in reversed(graph.nodes):
        shows = node.op == "output" or (node.op == "call_function" and _may_write(node))
        if shows or (node in exposed and _may_alias(node.target)):
            exposed.update(node.all_input_nodes)
    return exposed


def _may_alias(target: Any) -> bool:
    if not is_operator(target):
        return True
    return target.is_view or target.overloadpacket.__name__ in _UNSAFE_VIEWS


def _key(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, _key(item)) for name, item in value.items()])
    if isinstance(value, int | float | complex):
        return repr(value).encode()  # Tells 1 from 1.0 and True, and 0.0 from -0.0.
    return value if isinstance(value, Node | str | torch.device) else id(value)
