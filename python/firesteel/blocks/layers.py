"""Calls of layers that were traced once, as they stand in a graph."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from .._compat.dynamo import nodes
from .._compat.dynamo.weights import WEIGHT, is_weight
from .._compat.tensors.examples import example_of, plain_tensors, storage_of
from ..profiling.scope import within_layer
from ..runtime.linked import Held, Hop, follow

LAYER_CALL = "firesteel_layer_call"
# The example of an input that is a layer.
_A_LAYER = object()


@dataclass(frozen=True, eq=False, slots=True)
class Template:
    """The graph of one layer, which takes the layer's tensors and then the call's operands."""

    graph: Graph
    # What its `get_attr` and `call_module` nodes name.
    attributes: dict[str, object]
    # From a layer to each of its tensors.
    paths: tuple[tuple[Hop, ...], ...]
    # For each result, the positions of the inputs that its gradient goes on to.
    gradient_sources: list[frozenset[int]]
    # The positions of the inputs that it updates in place.
    updated: frozenset[int]

    def operands_among(self, positions: frozenset[int]) -> tuple[int, ...]:
        """Find these inputs of the graph among the arguments of a call's node."""
        own = len(self.paths)
        return tuple(at - own + 1 for at in sorted(positions) if at >= own)


@dataclass(frozen=True, slots=True)
class LayerCall:
    """One call of a template, as `meta[LAYER_CALL]` of its node."""

    template: Template
    # As Dynamo spells the way to the layer.
    name: str
    layer: "weakref.ref[torch.nn.Module]"
    # Layers that are built alike have one number.
    group: int
    # Has Dynamo trace the frame again, and these groups layer by layer. It takes the reason too.
    give_up: Callable[[set[int], str], NoReturn]

    def tensors(self) -> list[torch.Tensor]:
        """List the layer's own tensors, while its frame is being compiled."""
        return [follow(self.layer(), path) for path in self.template.paths]


def call_layer(layer: torch.nn.Module, *operands: object, number: int) -> NoReturn:
    """The target of a layer's node. `number` keeps any two such nodes from looking alike."""
    raise AssertionError("The graph is cut at this node before it runs.")


def layer_nodes(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=call_layer)


def layer_call(node: Node) -> LayerCall:
    return node.meta[LAYER_CALL]


def give_up(calls: Sequence[LayerCall], reason: str) -> NoReturn:
    calls[0].give_up({call.group for call in calls}, reason)


def graphs_in(gm: GraphModule) -> list[Graph]:
    """List a graph, its subgraphs, and those of the layers that it calls."""
    templates = dict.fromkeys(layer_call(node).template for node in layer_nodes(gm.graph))
    held = [x for template in templates for x in template.attributes.values()]
    modules = [x for root in (gm, *held) if isinstance(root, GraphModule) for x in root.modules()]
    graphs = [x.graph for x in modules if isinstance(x, GraphModule)]
    return [*graphs, *(template.graph for template in templates)]


def run_eagerly(gm: GraphModule, *args: object) -> object:
    """Run a graph that may have calls of layers in it, op by op."""
    return _Interpreter(gm).run(*args)


class _Interpreter(Interpreter):
    def run_node(self, node: Node) -> object:
        if node.target is not call_layer:
            return super().run_node(node)
        (layer, *operands), _ = self.fetch_args_kwargs_from_env(node)
        template = layer_call(node).template
        root = nodes.module_holding(template.attributes)
        own = [follow(layer, path) for path in template.paths]
        return Interpreter(root, graph=template.graph).run(*own, *operands)


def memory_of(tensors: Sequence[torch.Tensor]) -> set[int | None]:
    return {storage_of(part) for tensor in tensors for part in plain_tensors(tensor)} - {None}


def with_lone_layers_put_back(
    traced: GraphModule, example_inputs: Sequence[object]
) -> tuple[GraphModule, list[Held]]:
    """Copy the graph, with each layer that shares with no other back in it, to fuse with the rest.

    The tensors of those layers become its last inputs, and the list leads to them.
    """
    gm = nodes.copy_without_code(traced)
    calls = {node: layer_call(node) for node in layer_nodes(gm.graph)}
    inputs = {node: at for at, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    passed = {storage_of(given) for node, given in zip(inputs, example_inputs) if node.users}
    passed.discard(None)
    storages = {node: memory_of(call.tensors()) for node, call in calls.items()}
    owners = Counter(storage for own in storages.values() for storage in own)
    uses = Counter(call.template for call in calls.values())
    held: list[Held] = []
    for node, call in calls.items():
        layer = node.all_input_nodes[0]
        layer.meta["example_value"] = _A_LAYER
        if call.template.updated and storages[node] & passed:
            give_up([call], "it updates a tensor in place that the model reads as well")
        # Within one graph, two inputs that are the same tensor would not see each other's updates.
        is_private = all(owners[s] == 1 and s not in passed for s in storages[node])
        if uses[call.template] == 1 and is_private:
            _put_back(gm, node, call)
            held += [Held(inputs[layer], path) for path in call.template.paths]
    return gm, held


def _put_back(gm: GraphModule, node: Node, call: LayerCall) -> None:
    graph, template = gm.graph, call.template
    inputs = template.graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        own = [add_input(graph, like) for like in inputs[: len(template.paths)]]
    copies: dict[Node, Node] = dict(zip(inputs, [*own, *node.args[1:]]))  # type: ignore[list-item]
    with graph.inserting_before(node):
        results: Sequence[Node] = graph.graph_copy(template.graph, copies)  # type: ignore[assignment]
    for original, copy in copies.items():
        if original.op != "placeholder" and (stack := copy.meta.get("nn_module_stack")):
            copy.meta["nn_module_stack"] = within_layer(stack, call.name)
    for name, value in template.attributes.items():
        setattr(gm, name, value)
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    graph.erase_node(node)


def add_input(graph: Graph, like: Node) -> Node:
    """Add a placeholder for the value of a node of another graph."""
    node = graph.placeholder(like.name)
    node.target = node.name
    node.meta = {"example_value": example_of(like), WEIGHT: is_weight(like)}
    if nodes.TENSOR_MARKS in like.meta:
        node.meta[nodes.TENSOR_MARKS] = like.meta[nodes.TENSOR_MARKS]
    return node
