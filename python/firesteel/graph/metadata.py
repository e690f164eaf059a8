"""Questions about the fake values in `node.meta["val"]`. None of them adds a guard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.tensors.examples import storage_of
from ..pytree import tree_leaves

_KINDS = (bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat)


def storages_of(value: object) -> list[int | None]:
    """List the storage of each tensor in a value, or None for a tensor that has none."""
    return [storage_of(leaf) for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def shares_storage(first: Node, second: Node) -> bool:
    """Tell whether a tensor of one node's result lies in the storage of one of the other's."""
    return not _storage_set(first).isdisjoint(_storage_set(second))


def aliases_of(node: Node) -> list[Node]:
    """List the other nodes that share storage with `node`, in graph order."""
    wanted = _storage_set(node)
    others = (other for other in node.graph.nodes if other is not node and other.op != "output")
    return [other for other in others if not wanted.isdisjoint(storages_of(other.meta.get("val")))]


def _storage_set(node: Node) -> set[int | None]:
    return set(storages_of(value_of(node))) - {None}


def value_of(node: Node) -> Any:
    if "val" not in node.meta:
        raise ValueError(f"The node {node.name} has no metadata. Call update() after an edit.")
    return node.meta["val"]


def same_metadata(first: object, second: object) -> bool:
    """Tell whether two values provably have the same layout, and lie in the same storage."""
    return same_layout(first, second) and storages_of(first) == storages_of(second)


def same_layout(first: Any, second: Any) -> bool:
    """Tell whether two values provably agree in all but their storage."""
    if isinstance(first, torch.Tensor):
        return (
            same_type(first, second)
            and (first.is_conj(), first.is_neg()) == (second.is_conj(), second.is_neg())
            and (
                first.layout != torch.strided
                or same_sizes(
                    (*first.stride(), first.storage_offset()),
                    (*second.stride(), second.storage_offset()),
                )
            )
        )
    if isinstance(first, (tuple, list)):
        return (
            isinstance(second, (tuple, list))
            and len(first) == len(second)
            and all(map(same_layout, first, second))
        )
    if isinstance(first, dict):
        return isinstance(second, dict) and same_layout([*first.items()], [*second.items()])
    for kind in _KINDS:
        if isinstance(first, kind) or isinstance(second, kind):
            return isinstance(first, kind) and isinstance(second, kind) and _same(first, second)
    return first is second or (type(first) is type(second) and bool(first == second))


def same_type(first: torch.Tensor, second: object) -> bool:
    """Tell whether `second` is a tensor of provably the same dtype, device, layout and shape."""
    return (
        isinstance(second, torch.Tensor)
        and (first.dtype, first.device, first.layout)
        == (second.dtype, second.device, second.layout)
        and same_sizes(first.shape, second.shape)
    )


def same_sizes(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(_same, first, second))


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return first.hex() == second.hex()  # NaN equals itself, and the zeros differ
    return first is second or statically_known_true(first == second)
