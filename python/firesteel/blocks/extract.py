"""A piece as a graph of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._compat.dynamo import nodes
from .._compat.dynamo.fakes import channels_last_like
from .._compat.tensors import symbols
from .._compat.tensors.examples import example_of
from . import images
from .boundary import is_size
from .flat import FlatGraph
from .layers import Template, add_input
from .order import KernelChoice, Modes
from .pieces import Piece


def piece_examples(flat: FlatGraph, piece: Piece, example_inputs: Sequence[object]) -> list[object]:
    """List a piece's inputs. The graph's own are as they came, since their fakes may be updated."""
    order = flat.order
    return [*piece.boundary.sizes.values()] + [
        example_inputs[value]
        if value < order.input_count and nodes.is_dynamo_input(order.leaves[value])
        else channels_last_like(flat.examples[value])
        if value in piece.boundary.turned
        else flat.examples[value]
        for value in piece.boundary.values
    ]


def piece_module(flat: FlatGraph, piece: Piece) -> GraphModule:
    """Make a piece's graph. Its nodes keep their `meta`, so an error names the user's line."""
    order, graph = flat.order, Graph()
    leaf_count = len(order.leaves)

    sizes = {
        expression: _placeholder(graph, f"size_{position}", size)
        for position, (expression, size) in enumerate(piece.boundary.sizes.items())
    }
    outside: dict[int, Any] = {
        value: _placeholder(graph, f"input_{position}", flat.examples[value])
        for position, value in enumerate(piece.boundary.values)
    }
    outside |= {x: images.take_turned(outside[x]) for x in outside if x in piece.boundary.turned}
    attributes: dict[str, object] = {}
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
        switch.to(order.modes_at(row))
        copies[order.rows[row]] = copy = graph.node_copy(order.rows[row], copy_of)
        copied.append(copy)
    switch.to(order.modes[0][1])
    graph.output(
        tuple(_leaving(copied[x], x in piece.detached, x in piece.turned) for x in piece.outputs)
    )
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


def sizes_for(template: Template, flat: FlatGraph) -> list[torch.SymInt]:
    """List the symbols of a template's inputs, since AOTAutograd wants each as an input."""
    inputs = map(example_of, template.graph.find_nodes(op="placeholder"))
    examples = [x for x in inputs if isinstance(x, torch.Tensor | torch.SymInt)]
    given = {symbols.expression_of(x) for x in examples if isinstance(x, torch.SymInt)}
    used = dict.fromkeys(symbol for x in examples for symbol in free_symbols(x))
    sources = flat.order.sources
    return [sources[symbol].example for symbol in used if symbol in sources and symbol not in given]


class Surroundings(NamedTuple):
    """What a call of a layer adds to its template. Positions are the template's."""

    modes: Modes
    detached: frozenset[int]
    turned_inputs: frozenset[int]
    turned_results: frozenset[int]


def layer_module(
    template: Template, sizes: Sequence[torch.SymInt], callers: Modes, around: Surroundings
) -> GraphModule:
    """Make the graph of a piece that calls a layer. It takes `sizes` last."""
    graph = Graph()
    copies = {node: add_input(graph, node) for node in template.graph.find_nodes(op="placeholder")}
    for position, size in enumerate(sizes):
        _placeholder(graph, f"size_{position}", size)
    for position, node in enumerate(list(copies)):
        if position in around.turned_inputs:
            copies[node] = images.take_turned(copies[node])
    switch = _ModeSwitch(graph, callers)
    switch.to(around.modes)
    results: Sequence[Node] = graph.graph_copy(template.graph, copies)  # type: ignore[assignment]
    switch.to(callers)
    ways = [(at in around.detached, at in around.turned_results) for at in range(len(results))]
    graph.output(tuple(_leaving(x, *way) for x, way in zip(results, ways)))
    return nodes.module_without_code(template.attributes, graph)


def _placeholder(graph: Graph, name: str, example: object) -> Node:
    node = graph.placeholder(name)
    node.meta["example_value"] = example
    return node


def _leaving(node: Node, is_detached: bool, is_turned: bool) -> Node:
    node = images.turn(node) if is_turned else node
    if not is_detached:
        return node
    result = node.graph.call_method("detach", (node,))
    result.meta = {**node.meta, "example_value": example_of(node).detach()}
    return result


class _ModeSwitch:
    """Writes the nodes that lead from one set of modes to the next."""

    def __init__(self, graph: Graph, modes: Modes) -> None:
        self._graph = graph
        self._modes = modes
        self._entered: list[Node] = []

    def to(self, modes: Modes) -> None:
        if modes == self._modes:
            return
        graph, entered, (grad, _, attention) = self._graph, self._entered, self._modes
        while tuple(node.args for node in entered) != modes.autocasts[: len(entered)]:
            graph.call_function(nodes.EXIT_AUTOCAST, (entered.pop(),))
        for arguments in modes.autocasts[len(entered) :]:
            entered.append(graph.call_function(nodes.ENTER_AUTOCAST, arguments))
        if modes.grad != grad:
            graph.call_function(nodes.SET_GRAD_ENABLED, (modes.grad,))
        if modes.attention is not None and modes.attention != attention:
            self._choose(modes.attention[0])
        elif modes.attention is None and attention is not None:
            self._choose(attention[1])
        self._modes = modes

    def _choose(self, choice: KernelChoice) -> None:
        call = self._graph.call_function
        kernels = [call(nodes.ATTENTION_KERNEL_NAMED, (name,)) for name in choice.names]
        call(nodes.SET_ATTENTION_KERNELS, (kernels, choice.is_ordered))
