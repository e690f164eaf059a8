"""Has a graph give None for the logits of a loss that it also returns."""

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from .._compat.dynamo.breaks import ends_at_a_break
from .._compat.tensors.examples import example_of

_LOSSES = (functional.cross_entropy, functional.log_softmax, torch.log_softmax, "log_softmax")
# What may lie between a head and its loss, as methods or as functions.
_ON_THE_WAY = frozenset(
    {
        *("float", "to", "type", "contiguous", "view", "reshape", "flatten", "getitem"),
        *("transpose", "permute", "tanh", "mul", "imul", "div", "truediv", "itruediv", "add"),
    }
)


def drop_logits(gm: GraphModule) -> None:
    """Edit a graph of Dynamo's, unless code after a graph break may still need them."""
    output = gm.graph.output_node()
    (returned,) = output.args
    if ends_at_a_break(gm) or not isinstance(returned, tuple | list):
        return
    results = [x for x in returned if isinstance(x, Node) and _is_trained(x)]
    losses = _ancestors([x for x in results if not example_of(x).dim()])
    logits = {x for node in losses if node.target in _LOSSES for x in _way_from_the_head(node)}
    if not logits.isdisjoint(results):
        output.args = (tuple(None if isinstance(x, Node) and x in logits else x for x in returned),)
        gm.recompile()


def _is_trained(node: Node) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and example.requires_grad


def _ancestors(nodes: list[Node]) -> set[Node]:
    found = set(nodes)
    while nodes:
        sources = [x for x in nodes.pop().all_input_nodes if x not in found]
        found.update(sources)
        nodes += sources
    return found


def _way_from_the_head(loss: Node) -> list[Node]:
    way = [next(iter(loss.all_input_nodes))]
    while _name(way[-1]) in _ON_THE_WAY:
        if not (sources := [x for x in way[-1].all_input_nodes if _is_trained(x)]):
            break
        way.append(max(sources, key=lambda source: example_of(source).dim()))
    return [node for node in way if node.op != "placeholder"]


def _name(node: Node) -> object:
    return node.target if node.op == "call_method" else getattr(node.target, "__name__", None)
