"""Adding nodes, with their metadata, for firesteel's own passes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._compat.tensors.fake_ops import fake_mode_of, faking
from ..pytree import tree_leaves
from .provenance import inherited_meta

# Autograd puts these around what it saves. Each gives its argument as it is.
ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


class Inserter:
    """Puts nodes ahead of `anchor`, as if they came from the same line as it, or as `like`."""

    def __init__(self, anchor: Node, like: Node | None = None) -> None:
        self._anchor, self._like = anchor, like or anchor
        self._mode = fake_mode_of(tree_leaves(self._like.meta["val"]))

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        values, keywords = map_arg((args, kwargs), lambda node: node.meta["val"])
        with faking(self._mode):
            value = target(*values, **keywords)
        return self.call_giving(value, target, *args, **kwargs)

    def call_giving(
        self, value: Any, target: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Node:
        """For a result that is known. Running an op on fake tensors takes up to a millisecond."""
        anchor = self._anchor
        with anchor.graph.inserting_before(anchor):
            node = anchor.graph.call_function(target, args, kwargs)
        node.meta = inherited_meta(self._like)
        node.meta["val"] = value
        return node

    def contiguous_copy(self, node: Node) -> Node:
        return self.call(torch.ops.aten.clone.default, node, memory_format=torch.contiguous_format)

    def example(self, sizes: Iterable[Any], strides: Iterable[Any], dtype: torch.dtype) -> Any:
        """A fake CPU tensor with a storage of its own."""
        with faking(self._mode):
            return torch.empty_strided(tuple(sizes), tuple(strides), dtype=dtype, device="cpu")


def erase_unused(nodes: Iterable[Node]) -> None:
    """Of these, given with users first, erase each that nothing uses."""
    for node in nodes:
        if not node.users:
            node.graph.erase_node(node)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def arguments(node: Node) -> tuple[Any, ...]:
    return node.args


def example(node: Any) -> Any:
    """Untyped, as `arguments` is: the op of a node says what its arguments are."""
    return node.meta["val"]
