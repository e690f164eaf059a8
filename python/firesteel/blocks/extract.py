"""A piece as a graph of its own."""

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.dynamo import nodes
from .._compat.tensors import symbols
from .boundary import is_size
from .flat import FlatGraph
from .order import Modes
from .pieces import Piece


def piece_examples(flat: FlatGraph, piece: Piece, example_inputs: Sequence[Any]) -> list[Any]:
    """An input of the graph is given as it came: its fake tensor may have been updated since."""
    order = flat.order
    return [*piece.boundary.sizes.values()] + [
        example_inputs[value]
        if value < order.input_count and nodes.is_dynamo_input(order.leaves[value])
        else flat.examples[value]
        for value in piece.boundary.values
    ]


def piece_module(flat: FlatGraph, piece: Piece) -> GraphModule:
    """Its nodes keep their `meta`, so an error still names the user's line."""
    order, graph = flat.order, Graph()
    leaf_count = len(order.leaves)

    def placeholder(name: str, example: Any) -> Node:
        node = graph.placeholder(name)
        node.meta["example_value"] = example
        return node

    sizes = {
        expression: placeholder(f"size_{position}", size)
        for position, (expression, size) in enumerate(piece.boundary.sizes.items())
    }
    outside: dict[int, Any] = {
        value: placeholder(f"input_{position}", flat.examples[value])
        for position, value in enumerate(piece.boundary.values)
    }
    attributes: dict[str, Any] = {}
    for value in piece.inputs:
        if is_size(flat, value):
            outside[value] = _size_argument(flat.examples[value], piece, sizes)
        elif value not in outside:
            name = f"attribute_{len(attributes)}"
            attributes[name] = flat.attributes[value]
            outside[value] = graph.create_node("get_attr", name)
    copies = {order.rows[v - leaf_count]: outside[v] for v in piece.inputs if v >= leaf_count}

    def copy_of(node: Node) -> Any:
        return copies[node] if node in copies else outside[order.leaf_numbers[node]]

    switch = _ModeSwitch(graph, order.modes[0][1])
    copied = []
    for row in range(piece.start, piece.end):
        switch.to(order.modes[bisect.bisect_right(order.modes, row, key=lambda m: m[0]) - 1][1])
        copies[order.rows[row]] = copy = graph.node_copy(order.rows[row], copy_of)
        copied.append(copy)
    switch.to(order.modes[0][1])
    graph.output(tuple(copied[row] for row in piece.outputs))
    return nodes.module_without_code(attributes, graph)


def _size_argument(example: Any, piece: Piece, sizes: dict[Any, Node]) -> Any:
    if isinstance(example, tuple):
        return tuple(_size_argument(size, piece, sizes) for size in example)
    if not isinstance(example, torch.SymInt):
        return example
    expression = symbols.expression_of(example)
    if expression.is_number:
        return int(expression)
    # Compiling an earlier piece may have replaced symbols since the boundary was described.
    known = piece.boundary.sizes.items()
    return next(sizes[key] for key, size in known if symbols.expression_of(size) == expression)


class _ModeSwitch:
    def __init__(self, graph: Graph, modes: Modes) -> None:
        self._graph = graph
        self._grad = modes.grad
        self._entered: list[Node] = []

    def to(self, modes: Modes) -> None:
        graph, entered = self._graph, self._entered
        while tuple(node.args for node in entered) != modes.autocasts[: len(entered)]:
            graph.call_function(nodes.EXIT_AUTOCAST, (entered.pop(),))
        for arguments in modes.autocasts[len(entered) :]:
            entered.append(graph.call_function(nodes.ENTER_AUTOCAST, arguments))
        if modes.grad != self._grad:
            graph.call_function(nodes.SET_GRAD_ENABLED, (modes.grad,))
            self._grad = modes.grad
