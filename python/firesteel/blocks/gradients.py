"""Which values of a graph a gradient comes back for, by the autograd history of their examples.

A piece's backward takes zeros for a result that gets none. The weights behind that result would
then get zeros where eager leaves `None`, or NaN where a derivative is infinite. So such a value
may not leave a piece as it is, even if another piece only takes its shape or dtype.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._compat.dynamo import nodes
from .._compat.tensors.autograd_nodes import Edge, edge_of, edges_behind
from .._compat.tensors.examples import example_of
from .calls import Effect
from .flat import FlatGraph, attribute_of, flatten_as_it_is, storages_of, tensors_in
from .layers import call_layer, layer_call


class Link(NamedTuple):
    """How gradients pass through a call whose examples do not show that."""

    # For each tensor that it returns, the operands that its gradient goes on to.
    sources: Sequence[Sequence[Node]]
    written: Sequence[Node] = ()


class Gradients:
    """Tells which values a gradient reaches. In doubt, it says that one does."""

    def __init__(self, flat: FlatGraph, results: Iterable[Any] | None = None) -> None:
        """Gradients start from `results`, or from all that the graph returns."""
        self._flat = flat
        self._rows = {node: row for row, node in enumerate(flat.order.rows)}
        self._last_writes: dict[int, int] = {}
        self._reached: set[Edge] = set()
        self._of_subgraphs: dict[Hashable, list[frozenset[int]]] = {}
        for row, effect, storages in flat.writes():
            if effect is not Effect.READS_PAST_VIEW:
                self._last_writes.update(dict.fromkeys(storages, row))
        links = {}
        for node, label in zip(flat.order.rows, flat.labels):
            if node.target is call_layer:
                links[node] = _through_layer(node)
            elif flat.calls[label].effect is Effect.CALLS_SUBGRAPHS:
                links[node] = self._through_subgraphs(node)
        # After a `detach_`, an example no longer shows what a linked call was given.
        self._is_known = not any(
            call.effect is Effect.FORBIDS_CUTS or (links and call.name == "detach_")
            for call in flat.calls
        )
        if self._is_known:
            returned = [flat.examples[value] for value in flat.results]
            self._walk(returned if results is None else [*results], links)

    def misses(self, example: Any, last: Node | None = None) -> bool:
        """Whether a value, as it is after the node `last`, requires a gradient and gets none."""
        if not self._is_known or not isinstance(example, torch.Tensor) or not example.requires_grad:
            return False
        if edge_of(example) in self._reached:
            return False
        return last is None or not self._is_written(example, after=self._rows[last])

    def _is_written(self, example: Any, after: int = -1) -> bool:
        """An update in place gives a tensor, and every view of it, a new history."""
        return bool(self._last_writes) and any(
            self._last_writes.get(storage, -1) > after for storage in storages_of([example])
        )

    def _walk(self, results: list[Any], links: Mapping[Node, Link]) -> None:
        inputs = _differentiable(self._flat.order.leaf_examples)
        ends = {edge_of(x) for x in inputs if not self._is_written(x)}
        for node in links:
            given = {*map(id, tensors_in(map(example_of, node.all_input_nodes)))}
            for result in _differentiable([example_of(node)]):
                if id(result) not in given and not self._is_written(result, self._rows[node]):
                    ends.add(edge_of(result))

        def reach(examples: Iterable[Any]) -> None:
            todo = [*map(edge_of, _differentiable(examples))]
            while todo:
                if (edge := todo.pop()) not in self._reached:
                    self._reached.add(edge)
                    todo += () if edge in ends else edges_behind(edge)

        reach([*results, *filter(self._is_written, inputs)])
        for node in sorted(links, key=self._rows.__getitem__, reverse=True):
            sources, written = links[node]
            if _differentiable(map(example_of, written)):
                reach(map(example_of, node.all_input_nodes))
            for result, operands in zip(tensors_in([example_of(node)]), sources):
                if not self.misses(result, node):
                    reach(map(example_of, operands))

    def _through_subgraphs(self, node: Node) -> Link:
        results, operands = tensors_in([example_of(node)]), node.all_input_nodes
        leaves = [self._flat.order.leaf_numbers.get(operand) for operand in operands]
        called = [leaf for leaf in leaves if leaf in self._flat.subgraphs]
        name, args = getattr(node.target, "__name__", ""), node.args[len(called) :]
        given = {at: x for at, x in enumerate(args) if type(x) is Node}
        written = [x for x in operands if self._is_written(example_of(x))]
        if name == nodes.CUSTOM_FUNCTION:
            (gradients,) = self._flat.attributes[called[1]].graph.output_node().args
            if isinstance(gradients, tuple | list) and len(gradients) == len(args):
                operands = [x for at, x in given.items() if gradients[at] is not None]
        elif name == nodes.CHECKPOINT and not _differentiable(map(example_of, written)):
            positions = self._in_checkpoint(called[0], args, results)
            if positions is not None:
                return Link([[given[at] for at in own if at in given] for own in positions])
        return Link([operands] * len(results))

    def _in_checkpoint(
        self, leaf: int, args: Sequence[Any], results: list[torch.Tensor]
    ) -> list[frozenset[int]] | None:
        """None unless the subgraph's examples are the very ones of the call."""
        module = self._flat.attributes[leaf]
        inputs = [*map(example_of, module.graph.find_nodes(op="placeholder"))]
        outputs = tensors_in(map(example_of, module.graph.output_node().all_input_nodes))
        given = [example_of(x) if type(x) is Node else x for x in args]
        if len(given) != len(inputs) or [*map(id, outputs)] != [*map(id, results)]:
            return None
        key = self._flat.subgraphs[leaf].text, *(bool(_differentiable([x])) for x in inputs)
        if key not in self._of_subgraphs:
            inner = flatten_as_it_is(module.graph, functools.partial(attribute_of, module))
            self._of_subgraphs[key] = inputs_behind(inner, results)
        return self._of_subgraphs[key]


def _through_layer(node: Node) -> Link:
    template = layer_call(node).template

    def operands(positions: frozenset[int]) -> list[Any]:
        return [node.args[at] for at in template.operands_among(positions)]

    results = zip(template.gradient_sources, example_of(node))
    sources = [operands(positions) for positions, x in results if isinstance(x, torch.Tensor)]
    return Link(sources, operands(template.updated))


def inputs_behind(flat: FlatGraph, results: Iterable[Any]) -> list[frozenset[int]]:
    """For each of these results, the positions of the inputs that its gradient goes on to."""
    inputs = [example_of(node) for node in flat.order.leaves if node.op == "placeholder"]
    walks = (Gradients(flat, results=[result]) for result in results)
    return [frozenset(at for at, x in enumerate(inputs) if not walk.misses(x)) for walk in walks]


def _differentiable(examples: Iterable[Any]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(examples) if tensor.requires_grad]
