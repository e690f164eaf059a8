"""A block's graph, as Dynamo made it, in a form that holds no trace and that pickles."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from ..._compat.aot.subgraph_calls import higher_order_name
from ..._compat.dynamo import nodes
from ..._compat.dynamo.grad_mode_uses import uses_grad_mode
from ..._compat.tensors.examples import example_of, fixed_number
from ...context.job import SITE


class NotDifferentiable(Exception):
    """Says why a block has no derivatives beyond its backward."""


@dataclass(frozen=True, slots=True)
class _Result:
    row: int


class _Row(NamedTuple):
    op: str
    # For an attribute, its value.
    target: Any
    args: Any
    kwargs: Any
    site: int | None


class Listing(NamedTuple):
    rows: tuple[_Row, ...]

    def module(self) -> GraphModule:
        graph, attributes = Graph(), dict[str, object]()
        made: list[Node] = []
        for op, target, *arguments, site in self.rows:
            if op == "get_attr":
                value, target = target, f"attribute_{len(attributes)}"
                attributes[target] = value.module() if isinstance(value, Listing) else value
            args, kwargs = map_aggregate(
                arguments, lambda x: made[x.row] if isinstance(x, _Result) else x
            )
            made.append(graph.create_node(op, target, args, dict(kwargs), f"row_{len(made)}"))
            if site is not None:
                made[-1].meta["custom"] = {SITE: site}
        return nodes.module_without_code(attributes, graph)


def list_graph(module: GraphModule, is_backward: bool = False) -> Listing:
    """Raises `NotDifferentiable`. `is_backward` is for the backward of an `autograd.Function`."""
    rows: list[_Row] = []
    results: dict[Node, Any] = {}
    backwards = {_checked_backward(module, node) for node in module.graph.nodes}
    for node in module.graph.nodes:
        op, target = node.op, node.target
        if op == "call_module":
            raise NotDifferentiable("it calls a module that was not traced")
        if is_backward and uses_grad_mode(node):
            raise NotDifferentiable(
                "the backward of an autograd.Function in it sets or reads the grad mode"
            )
        # Dynamo traced it without gradients, but under `create_graph` it runs with them.
        if is_backward and target is nodes.SET_GRAD_ENABLED:
            continue
        if op != "placeholder" and (number := fixed_number(example_of(node))) is not None:
            results[node] = number
            continue
        args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
        if op == "get_attr":
            target = attrgetter(target)(module)
            if isinstance(target, GraphModule):
                target = list_graph(target, is_backward or node in backwards)
        elif higher_order_name(target) == nodes.CHECKPOINT:
            target, kwargs = _call_subgraph, {}
        results[node] = _Result(len(rows))
        rows.append(_Row(op, target, args, kwargs, (node.meta.get("custom") or {}).get(SITE)))
    return Listing(tuple(rows))


def _call_subgraph(module: GraphModule, *args: object) -> object:
    return torch.fx.Interpreter(module).run(*args)


def _checked_backward(module: GraphModule, node: Node) -> Node | None:
    """Refuse a higher-order op that autograd would get wrong. Give a function's backward."""
    name = higher_order_name(node.target)
    if name is None or name == nodes.CHECKPOINT:
        return None
    if name != nodes.CUSTOM_FUNCTION:
        raise NotDifferentiable(f"it calls {name}")
    forward, backward = node.all_input_nodes[:2]
    graphs = [attrgetter(str(x.target))(module).graph for x in (forward, backward)]
    results, saved = graphs[0].output_node().args[0]
    # torch 2.11 returns the values in between too, and drops their gradients.
    gradients = graphs[1].find_nodes(op="placeholder")
    returned = [x for x, gradient in zip(_listed(results), gradients) if gradient.users]
    inputs, found = graphs[0].find_nodes(op="placeholder"), graphs[1].output_node().args[0]
    # Its history is cut where no first derivative needs it.
    if any(y is None and x in saved and _requires_grad(x) for x, y in zip(inputs, _listed(found))):
        raise NotDifferentiable(
            "an autograd.Function in it saves an input that it gives no gradient"
        )
    for value in saved:
        example = example_of(value) if isinstance(value, Node) else None
        varies = isinstance(example, torch.Tensor) and (
            example.is_floating_point() or example.is_complex()
        )
        if varies and value.op != "placeholder" and value not in returned:
            raise NotDifferentiable(
                "an autograd.Function in it saves a tensor that is neither an input nor an output"
            )
    return backward


def _listed(values: object) -> Sequence[object]:
    return values if isinstance(values, tuple | list) else [values]


def _requires_grad(node: Node) -> bool:
    return getattr(example_of(node), "requires_grad", False)
