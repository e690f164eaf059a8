"""Sorting a graph with calls of layers in it into stretches to compile, and the nodes between."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._compat.dynamo.fakes import hint_of
from .._compat.dynamo.modes import CHECKS, MODE_SWITCHES
from .._compat.dynamo.trace import Trace
from .._compat.tensors.examples import example_of, storage_of, version_of
from .metadata import Metadata, current_modes
from .template import Template
from .tracer import LayerCall, call_layer
from .values import CannotShare

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True, slots=True)
class Cuts:
    # A list is a stretch. A lone node calls a layer, switches a mode or picks a value.
    steps: list[fx.Node | list[fx.Node]]
    # What the `get_attr` and `call_module` nodes name.
    attributes: dict[str, object]


def cut(gm: fx.GraphModule, calls: Sequence[fx.Node]) -> Cuts:
    graph = gm.graph
    attributes = {
        node.target: operator.attrgetter(node.target)(gm)
        for node in graph.nodes
        if node.op in ("get_attr", "call_module")
    }
    stamps: list[LayerCall] = [call.meta["stamp"] for call in calls]
    layouts = {node: layout for stamp in stamps for node, layout in stamp.earlier.items()}
    inputs = [
        node
        for node in graph.find_nodes(op="placeholder")
        if node.users and type(Trace.real_input(node)) in _PLAIN_TENSORS
    ]
    _check_inputs(inputs)

    passed = {storage_of(Trace.real_input(node)) for node in inputs}
    owners = Counter(storage for stamp in stamps for storage in stamp.storages)
    fetches = []
    for call, stamp in zip(calls, stamps):
        if stamp.template.mutates and stamp.storages & passed:
            raise CannotShare("it updates a tensor in place that the model reads as well")
        # Within one graph, two inputs that are the same tensor would not see each other's updates.
        is_private = all(owners[s] == 1 and s not in passed for s in stamp.storages)
        if stamp.template.uses == 1 and is_private:
            fetches.append(_put_back(call, stamp.template, layouts))
            attributes.update(stamp.template.attributes)

    steps = _find_steps(graph, fetches)
    for step in steps:
        if isinstance(step, list) or step.target is call_layer:
            for node in inputs_of(step if isinstance(step, list) else [step]):
                _check_crossing(node, layouts.get(node))
    return Cuts(steps, attributes)


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes)
    return list(dict.fromkeys(s for s in sources if s not in inside and s.op != "get_attr"))


def _put_back(call: fx.Node, template: Template, layouts: dict[fx.Node, Metadata]) -> fx.Node:
    """A layer that shares with no other goes back into the graph, to fuse with the rest."""
    graph = call.graph
    layer, *given = call.args
    inputs = template.graph.find_nodes(op="placeholder")
    # Its tensors are fetched up front, so that this makes no cut.
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        fetch = graph.call_function(template.likeness.tensors_of, (layer,))
        own = [graph.call_function(operator.getitem, (fetch, i)) for i in range(template.own_count)]
    for node, like in zip(own, inputs):
        node.meta.update(like.meta)
    copies: dict[fx.Node, Any] = dict(zip(inputs, [*own, *given]))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(template.graph, copies)
    for user in list(call.users):
        result = results[user.args[1]]
        layouts[result] = layouts[user]
        user.replace_all_uses_with(result)
        graph.erase_node(user)
    graph.erase_node(call)
    return fetch


def _find_steps(graph: fx.Graph, fetches: list[fx.Node]) -> list[fx.Node | list[fx.Node]]:
    body = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    calls = [i for i, node in enumerate(body) if node.target is call_layer]
    lone = {*fetches, *(body[i] for i in calls)}
    lone |= {user for node in lone for user in node.users}

    # A `with` block around a layer has its two ends in different stretches.
    switches = [i for i, node in enumerate(body) if node not in lone and _is_switch(node)]
    modes = current_modes()
    if any(
        body[i].meta["stamp"].modes != modes or (switches and switches[0] < i < switches[-1])
        for i in calls
    ):
        for switch in (body[i] for i in switches):
            if switch.target not in MODE_SWITCHES:
                raise CannotShare(f"it may be called under {switch.name}")
            lone.add(switch)

    steps: list[fx.Node | list[fx.Node]] = []
    for node in body:
        if node in lone:
            steps.append(node)
        elif steps and isinstance(steps[-1], list):
            steps[-1].append(node)
        else:
            steps.append([node])
    return steps


def _is_switch(node: fx.Node) -> bool:
    """A node that takes no tensor and gives no value is there to change global state."""
    if node.op != "call_function" or node.target in CHECKS:
        return False
    values = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list)
    return not isinstance(example_of(node), values) and not any(
        isinstance(example_of(source), torch.Tensor) for source in node.all_input_nodes
    )


def _check_inputs(inputs: list[fx.Node]) -> None:
    """What only a graph that Dynamo hands over whole can do with its inputs."""
    sharers = Counter(storage_of(example_of(node)) for node in inputs)
    for node in inputs:
        fake = example_of(node)
        first, last = Metadata.of(Trace.real_input(node)), Metadata.of(fake)
        sizes = tuple(map(hint_of, last.numbers))
        if first.numbers != sizes or first.requires_grad != last.requires_grad:
            raise CannotShare(f"the shape or the requires_grad of {node.name} changes in place")
        if sharers[storage_of(fake)] > 1 and version_of(fake) > 0:
            raise CannotShare(f"{node.name} overlaps another input, and may be updated in place")


def _check_crossing(node: fx.Node, earlier: Metadata | None) -> None:
    if node.op == "placeholder":
        return
    example = example_of(node)
    if not isinstance(example, (torch.Tensor, torch.SymInt)):
        raise CannotShare(f"{node.name}, which is no tensor or size, is kept across it")
    if free_unbacked_symbols(example):
        raise CannotShare("a size that depends on a tensor's contents is kept across it")
    # A piece is compiled for a fake tensor's final metadata.
    if earlier is not None and not earlier.is_current():
        raise CannotShare(f"the shape or the requires_grad of {node.name} changes in place")
