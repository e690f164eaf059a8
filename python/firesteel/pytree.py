"""Nested containers as a flat list of leaves, with the results of `torch.utils._pytree`.

Tuples, lists, dicts, named tuples and every type registered with torch are containers. Anything
else is a leaf, `None` included. A cycle, or more than 1,000 levels of nesting, raises
`RecursionError`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ._compat.pytree import TorchTreeSpec
from ._core.pytree import TreeSpec, flatten, leaves

__all__ = [
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_structure",
    "tree_unflatten",
]

_IsLeaf = Callable[[Any], bool] | None
_SPEC_TYPES = (TreeSpec, TorchTreeSpec)


def tree_flatten(tree: object, is_leaf: _IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """List the leaves from left to right, with the structure that `tree_unflatten` takes."""
    return flatten(tree, is_leaf)


def tree_unflatten(leaves: Iterable[object], treespec: TreeSpec | TorchTreeSpec) -> Any:
    """Rebuild a tree. The structure may also be one of torch's."""
    if isinstance(treespec, _SPEC_TYPES):
        return treespec.unflatten(leaves)
    if isinstance(leaves, _SPEC_TYPES):  # torch takes the two in either order
        return leaves.unflatten(treespec)
    raise TypeError(f"tree_unflatten needs a TreeSpec, not a {type(treespec).__name__}.")


def tree_leaves(tree: object, is_leaf: _IsLeaf = None) -> list[Any]:
    """List the leaves from left to right."""
    return leaves(tree, is_leaf)


def tree_structure(tree: object, is_leaf: _IsLeaf = None) -> TreeSpec:
    """Give the structure without the leaves. It compares, hashes, prints and pickles."""
    return flatten(tree, is_leaf)[1]


def tree_map(
    func: Callable[..., object], tree: object, *rests: object, is_leaf: _IsLeaf = None
) -> Any:
    """Apply `func` to each leaf, and to what `rests` hold in its place. Returns a like tree."""
    first, treespec = flatten(tree, is_leaf)
    others = [treespec.flatten_up_to(rest) for rest in rests]
    return treespec.unflatten(map(func, first, *others))
