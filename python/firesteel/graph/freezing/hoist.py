"""Moves constants out of a graph, into recipes."""

import operator

import torch
from torch.fx import GraphModule, Node

from ..._compat.dynamo.weights import outside_tracing
from ..._compat.ops.onednn import PACKED
from ..._compat.ops.operators import operator_path
from ...runtime.program import OperatorName
from ...runtime.prologue import Instruction, Layout, Recipe, Slot
from ..editing import erase_unused
from .constants import Constants, is_literal, is_view


def hoist_constants(gm: GraphModule, constants: Constants) -> tuple[Recipe, ...]:
    graph = gm.graph
    inputs = graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(inputs)}
    results = _results(gm, constants)
    recipes = []
    last = inputs[-1]
    for group in _groups(gm, results):
        kept = [node for node in group if node in results]
        recipes.append(_recipe(gm, group, kept, positions))
        for node in kept:
            with graph.inserting_after(last):
                last = graph.placeholder(f"frozen_{node.name}")
            last.meta = {key: node.meta[key] for key in ("val", PACKED) if key in node.meta}
            node.replace_all_uses_with(last)
    erase_unused([x for x in reversed(graph.nodes) if x in constants and x not in positions])
    return tuple(recipes)


def _results(gm: GraphModule, constants: Constants) -> set[Node]:
    """Returns what the graph will be given.

    It keeps views, and what it computes from sizes alone.
    """
    staying = {node for node in gm.graph.nodes if node not in constants}
    results = set()
    for node in reversed(gm.graph.nodes):
        if node.op == "call_function" and node in constants and not staying.isdisjoint(node.users):
            is_tensor = isinstance(node.meta["val"], torch.Tensor)
            if is_tensor and constants.follows_weights(node) and not is_view(node):
                results.add(node)
            else:
                staying.add(node)
    return results


def _groups(gm: GraphModule, results: set[Node]) -> list[list[Node]]:
    """Returns the calls behind the results, parted so that a changed weight redoes little."""
    needed = set(results)
    for node in reversed(gm.graph.nodes):
        if node in needed:
            needed.update(x for x in node.all_input_nodes if x.op == "call_function")
    groups: dict[Node, list[Node]] = {}
    first_of: dict[Node, Node] = {}
    for node in filter(needed.__contains__, gm.graph.nodes):
        waiting = [node]
        while waiting:
            member = waiting.pop()
            if member in needed and member not in first_of:
                first_of[member] = node
                waiting += [*member.all_input_nodes, *member.users]
        groups.setdefault(first_of[node], []).append(node)
    return list(groups.values())


def _recipe(
    gm: GraphModule, group: list[Node], results: list[Node], positions: dict[Node, int]
) -> Recipe:
    weights = list({x: None for node in group for x in node.all_input_nodes if x in positions})
    slots = {node: Slot(number) for number, node in enumerate([*weights, *group])}

    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return slots[value] if isinstance(value, Node) else value

    def instruction(node: Node) -> Instruction:
        layout = _layout(node)
        if is_literal(node):
            literal = operator.attrgetter(str(node.all_input_nodes[0].target))(gm)
            with outside_tracing():
                elements = literal.tolist()
            kind = {"dtype": literal.dtype, "device": literal.device}
            return Instruction(torch.tensor, (elements,), kind, layout)
        path = operator_path(node.target)
        keywords = {name: plain(value) for name, value in node.kwargs.items()}
        target = OperatorName(path) if path else node.target
        return Instruction(target, tuple(map(plain, node.args)), keywords, layout)

    return Recipe(
        tuple(positions[weight] for weight in weights),
        tuple(map(_layout, weights)),
        tuple(map(instruction, group)),
        tuple(slots[node] for node in results),
    )


def _layout(node: Node) -> Layout | None:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor) or PACKED in node.meta:
        return None
    return tuple(value.shape), value.stride(), value.dtype
