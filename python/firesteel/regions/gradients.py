"""Which results of a piece no gradient comes back for.

A piece's backward would take zeros for them. The weights behind such a result would then get zeros
where eager leaves `None`, or NaN where a derivative is infinite. So the piece detaches them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from .._compat.examples import example_of
from ..blocks.calls import Effect, study
from .template import Template
from .tracer import call_layer


class Gradients:
    """Errs toward saying that a gradient reaches a value."""

    def __init__(self, graph: fx.Graph) -> None:
        self._in_templates: dict[tuple[Template, frozenset[int]], set[fx.Node]] = {}
        is_training = any(_requires_grad(node) for node in graph.nodes)
        results = graph.output_node().all_input_nodes
        self._reached = self._walk(graph, results) if is_training else set()

    def is_missed(self, node: fx.Node) -> bool:
        """Whether it requires a gradient and gets none."""
        return node not in self._reached and _requires_grad(node)

    def missed_results(self, call: fx.Node) -> frozenset[int]:
        """The positions of such results of a layer."""
        return _unreached(call, self._reached)

    def _walk(self, graph: fx.Graph, results: Iterable[fx.Node]) -> set[fx.Node]:
        reached = set(results)
        for node in reversed(graph.nodes):
            if node.target is call_layer:
                reached.update(self._through_layer(node, _unreached(node, reached)))
            elif node.op.startswith("call"):
                effect = study(node).effect
                # After a `detach_`, an example no longer shows what the tensor was.
                if effect in (Effect.WRITES_METADATA, Effect.FORBIDS_CUTS):
                    return set(graph.nodes)
                # What is written in place may be read through any alias.
                if effect is not Effect.NONE or (node in reached and _may_pass_gradient(node)):
                    reached.update(node.all_input_nodes)
        return reached

    def _through_layer(self, call: fx.Node, missed: frozenset[int]) -> list[fx.Node]:
        template: Template = call.meta["stamp"].template
        if (template, missed) not in self._in_templates:
            results: Any = template.graph.output_node().args[0]
            wanted = [result for at, result in enumerate(results) if at not in missed]
            self._in_templates[template, missed] = self._walk(template.graph, wanted)
        inputs = template.graph.find_nodes(op="placeholder")[template.own_count :]
        given: Any = call.args[1:]
        return [x for x, own in zip(given, inputs) if own in self._in_templates[template, missed]]


def _unreached(call: fx.Node, reached: set[fx.Node]) -> frozenset[int]:
    outputs = call.meta["stamp"].template.outputs
    positions = {user.args[1] for user in call.users if user in reached}
    return frozenset(at for at, x in enumerate(outputs) if x.requires_grad and at not in positions)


def _requires_grad(node: fx.Node) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and example.requires_grad


def _may_pass_gradient(node: fx.Node) -> bool:
    known = isinstance(example_of(node), torch.Tensor | torch.Size | torch.SymInt)
    return _requires_grad(node) or not known


def detached(node: fx.Node) -> fx.Node:
    result = node.graph.call_method("detach", (node,))
    result.meta = {**node.meta, "example_value": example_of(node).detach()}
    return result
