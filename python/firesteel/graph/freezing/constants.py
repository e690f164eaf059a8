"""Which nodes have the same value for as long as the weights do."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._compat.dynamo.nodes import has_symbolic_sizes
from ..._compat.ops.operators import is_operator, schema_of
from ..._compat.tensors.examples import storage_of
from ...pytree import tree_leaves
from ..metadata import storages_of

aten = torch.ops.aten

# A result is kept if it is this small, or at most twice as large as its operands. Dequantised
# weights are not, since keeping them would undo what quantising saved.
_SMALL_BYTES = 4 << 20
_MOST_LITERAL_ELEMENTS = 1024


class Constants:
    def __init__(self, graph: Graph, weights: Collection[int]) -> None:
        # Of each constant, whether it depends on a weight.
        self._nodes: dict[Node, bool] = {}
        self.written = _storages_given_to([node for node in graph.nodes if _may_write(node)])
        # The caller owns what it gets, and may write to it.
        self.exposed = self.written | _storages_given_to([graph.output_node()])
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            if position in weights and _is_fixed(value) and storage_of(value) not in self.written:
                self._nodes[node] = True
        for node in graph.nodes:
            if is_literal(node):
                self._add_if_private(node, False)
            elif _is_repeatable(node) and all(x in self._nodes for x in node.all_input_nodes):
                self._add_if_private(node, any(map(self.follows_weights, node.all_input_nodes)))

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def follows_weights(self, node: Node) -> bool:
        return self._nodes.get(node, False)

    def add(self, node: Node) -> Node:
        """Notes a new node that is computed from weights alone."""
        self._nodes[node] = True
        return node

    def _add_if_private(self, node: Node, follows_weights: bool) -> None:
        parts = tree_leaves(node.meta.get("val"))
        if not all(map(_is_fixed, parts)) or not self.exposed.isdisjoint(storages_of(parts)):
            return
        if is_view(node) or (all(map(_fills_storage, parts)) and _is_worth_keeping(node, parts)):
            self._nodes[node] = follows_weights


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return not _storages_given_to([node]).isdisjoint(storages_of(node.meta["val"]))


def is_literal(node: Node) -> bool:
    """Whether it is a small `torch.tensor(...)` in the user's code."""
    return (
        node.target is aten.lift_fresh_copy.default
        and node.all_input_nodes[0].op == "get_attr"
        and 0 < node.meta["val"].numel() <= _MOST_LITERAL_ELEMENTS
    )


def _storages_given_to(nodes: list[Node]) -> set[int | None]:
    sources = [source for node in nodes for source in node.all_input_nodes]
    return set(storages_of([source.meta.get("val") for source in sources])) - {None}


def _may_write(node: Node) -> bool:
    """Whether a node may change its operands.

    What has no schema may also hand its operands on, as a loop that runs no step does.
    """
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return not is_operator(node.target) or schema_of(node.target).is_mutable


def _is_repeatable(node: Node) -> bool:
    target = node.target
    return target is operator.getitem or (
        is_operator(target)
        and target.namespace in ("aten", "prims")
        and not schema_of(target).is_mutable
        and torch.Tag.nondeterministic_seeded not in target.tags
        # These may read past a weight's own elements.
        and "as_strided" not in target.__name__
    )


def _is_fixed(value: Any) -> bool:
    return (
        storage_of(value) is not None
        and value.device.type == "cpu"
        and not has_symbolic_sizes(value)
        and not (value.is_conj() or value.is_neg() or value.is_quantized)
        and value.numel() > 0
    )


def _fills_storage(value: torch.Tensor) -> bool:
    return value.untyped_storage().nbytes() == value.numel() * value.itemsize


def _is_worth_keeping(node: Node, parts: list[torch.Tensor]) -> bool:
    operands = tree_leaves([source.meta.get("val") for source in node.all_input_nodes])
    return _bytes(parts) <= max(_SMALL_BYTES, 2 * _bytes(operands))


def _bytes(values: Sequence[object]) -> int:
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    return sum(min(x.numel() * x.itemsize, x.untyped_storage().nbytes()) for x in tensors)
