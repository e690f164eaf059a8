"""Preparing a backward graph for the outputs that get no gradient.

Autograd hands it zeros for those, where eager would not run their part of backward at all.
"""

import operator
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.aot.aot_autograd import custom_function_of, is_output_gradient
from .reach import ALWAYS, Reach

aten = torch.ops.aten

_SUMS = (aten.add.Tensor, aten.sub.Tensor)
# Zeros stay zeros in these, whereas a product with an infinity is NaN.
_KEEP_ZEROS = (
    *_SUMS,
    aten._to_copy.default,
    aten._unsafe_view.default,
    aten.cat.default,
    aten.clone.default,
    aten.neg.default,
    aten.select_backward.default,
    aten.slice_backward.default,
    aten.sum.dim_IntList,
    operator.getitem,
)


def add_gates(backward: GraphModule) -> Reach:
    """Add an input, where gradients of different outputs meet, that says whether each counts."""
    graph = backward.graph
    inputs = graph.find_nodes(op="placeholder")
    given = [x for x in inputs if is_output_gradient(x)]
    sources = _sources(graph, given)
    stays_zero = set(given)
    gates: dict[tuple[int, torch.device], Node] = {}

    def gated(term: Node) -> Node:
        value = term.meta["val"]
        with value.fake_mode:
            if (key := (sources[term], value.device)) not in gates:
                with graph.inserting_after([*inputs, *gates.values()][-1]):
                    gates[key] = graph.placeholder(f"gate_{len(gates)}")
                gates[key].meta["val"] = value.new_empty((), dtype=torch.bool)
            zero = graph.call_function(
                aten.scalar_tensor.default, (0,), {"dtype": value.dtype, "device": value.device}
            )
            zero.meta = term.meta | {"val": value.new_empty(())}
            chosen = graph.call_function(aten.where.self, (gates[key], term, zero))
            chosen.meta = term.meta | {"val": torch.empty_like(value)}
        return chosen

    for node in [x for x in sources if x.op == "call_function"]:
        terms = [x for x in node.all_input_nodes if x in sources]
        if sources[node] != ALWAYS and _keeps_zeros(node) and stays_zero.issuperset(terms):
            stays_zero.add(node)
        for term in terms:
            may_be_alone = sources[term] != sources[node] and term not in stays_zero
            if may_be_alone and _can_gate(term) and node.target is not aten.copy_.default:
                with graph.inserting_before(node):
                    node.replace_input_with(term, gated(term))
    if gates:
        backward.recompile()
    results: Any = graph.output_node().args[0]
    return Reach(len(given), tuple(sources.get(x, ALWAYS) for x in results), tuple(gates))


def _sources(graph: Graph, given: list[Node]) -> dict[Node, int]:
    """Find, for each node that depends on these gradients, which of them."""
    sources = {node: 1 << at for at, node in enumerate(given)}
    # Eager, too, runs all of an `autograd.Function`'s backward, with zeros for what is missing.
    functions: dict[int, int] = {}
    while True:
        before = dict(functions)
        for node in graph.nodes:
            terms = [sources[x] for x in node.all_input_nodes if x in sources]
            if not terms or node.op == "output" or isinstance(node.meta.get("val"), torch.SymInt):
                continue
            found = reduce(operator.or_, terms)
            if (function := custom_function_of(node)) is not None:
                found = functions[function] = found | functions.get(function, 0)
            # A custom backward may return a gradient that it makes from nothing.
            adds_more = node.target in _SUMS and not all(
                x in sources or _is_zeros(x) for x in node.args[:2]
            )
            sources[node] = ALWAYS if adds_more else found
        if functions == before:
            return sources


def _keeps_zeros(node: Node) -> bool:
    return node.target in _KEEP_ZEROS or getattr(node.target, "is_view", False)


def _is_zeros(x: object) -> bool:
    makers = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
    return isinstance(x, Node) and x.target in makers


def _can_gate(term: Node) -> bool:
    value = term.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return value.is_complex() or (value.is_floating_point() and value.element_size() > 1)
