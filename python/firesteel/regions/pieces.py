"""Compiling a graph with calls of layers in it: each template once, and the stretches between."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._compat.dynamo_fakes import (
    backend_input,
    example_of,
    expression_of,
    free_symbols,
    free_unbacked_symbols,
    hint_of,
    storage_of,
)
from .._compat.dynamo_modes import CHECKS, MODE_SWITCHES, Switchboard
from .._compat.dynamo_trace import Trace
from .layout import Layout, current_modes
from .template import Template, add_input
from .tracer import Stamp, call_layer
from .values import CannotShare

Compiled = Callable[..., Sequence[Any]]
Compiler = Callable[[fx.GraphModule, list[Any]], Compiled]


def compile_in_pieces(gm: fx.GraphModule, examples: list[Any], compiler: Compiler) -> Compiled:
    calls = list(gm.graph.find_nodes(op="call_function", target=call_layer))
    if not calls:
        return compiler(gm, examples)
    frame = calls[0].meta["stamp"].frame
    try:
        splitter = _Splitter(gm, calls, compiler)
    except CannotShare as reason:
        frame.give_up(set(frame.plan.groups), reason)
    with Switchboard() as switchboard:
        driver = splitter.link(switchboard)

    def run(*args: Any) -> Sequence[Any]:
        with Switchboard() as switchboard:
            return driver(switchboard, *args)

    return run


class _Splitter:
    """Sorts the nodes into stretches to compile, and the few that a driver runs in between."""

    def __init__(self, gm: fx.GraphModule, calls: list[fx.Node], compiler: Compiler) -> None:
        self.graph = gm.graph
        self.compiler = compiler
        self.attributes = {
            node.target: operator.attrgetter(node.target)(gm)
            for node in gm.graph.nodes
            if node.op in ("get_attr", "call_module")
        }
        self.inputs = list(gm.graph.find_nodes(op="placeholder"))
        self.size_inputs = {
            expression_of(example_of(node)): node
            for node in self.inputs
            if isinstance(example_of(node), torch.SymInt)
        }
        self.layouts = {
            node: layout for call in calls for node, layout in call.meta["stamp"].earlier.items()
        }
        self.entry_modes = current_modes()
        self._restore_single_uses(calls)
        self.steps = self._find_steps()
        self._layers: dict[Template, Compiled] = {}

    def _restore_single_uses(self, calls: list[fx.Node]) -> None:
        """A layer that shares with no other goes back into the graph, to fuse with the rest."""
        reals = [Trace.real_input(node) for node in self.inputs]
        passed = {storage_of(real) for real in reals if type(real) in _PLAIN_TENSORS}
        stamps: list[Stamp] = [call.meta["stamp"] for call in calls]
        owners = Counter(storage for stamp in stamps for storage in stamp.storages)
        for call, stamp in zip(calls, stamps):
            if stamp.template.mutates and stamp.storages & passed:
                raise CannotShare("it updates a tensor in place that the model reads as well")
            # Within one graph, two inputs that are the same tensor would not see each other.
            is_private = all(owners[s] == 1 and s not in passed for s in stamp.storages)
            if stamp.template.uses == 1 and is_private:
                self._expand(call, stamp.template)

    def _expand(self, call: fx.Node, template: Template) -> None:
        graph = self.graph
        layer, *given = call.args
        inputs = list(template.graph.find_nodes(op="placeholder"))
        # Fetched up front, so that this makes no cut.
        with graph.inserting_before(self.inputs[-1].next):
            tensors = graph.call_function(template.likeness.tensors_of, (layer,))
            own = [
                graph.call_function(operator.getitem, (tensors, i))
                for i in range(template.own_count)
            ]
        tensors.meta["driven"] = True
        for node, like in zip(own, inputs):
            node.meta.update(like.meta)
        copies: dict[fx.Node, Any] = dict(zip(inputs, [*own, *given]))
        with graph.inserting_before(call):
            results: Any = graph.graph_copy(template.graph, copies)
        for user in list(call.users):
            result = results[user.args[1]]
            if user in self.layouts:
                self.layouts[result] = self.layouts[user]
            user.replace_all_uses_with(result)
            graph.erase_node(user)
        graph.erase_node(call)
        self.attributes.update(template.attributes)

    def _find_steps(self) -> list[fx.Node | list[fx.Node]]:
        body = [n for n in self.graph.nodes if n.op not in ("placeholder", "get_attr", "output")]
        calls = [i for i, node in enumerate(body) if node.target is call_layer]
        switches = [i for i, node in enumerate(body) if _is_switch(node)]
        # A `with` block around a layer has its two ends in different stretches.
        spans = any(
            body[i].meta["stamp"].modes != self.entry_modes
            or (switches and switches[0] < i < switches[-1])
            for i in calls
        )
        driven = {body[i] for i in calls} | {node for node in body if "driven" in node.meta}
        driven |= {user for node in driven for user in node.users}
        if spans:
            for i in switches:
                if body[i].target not in MODE_SWITCHES:
                    raise CannotShare(f"it may be called under {body[i].name}")
                driven.add(body[i])

        steps: list[fx.Node | list[fx.Node]] = []
        for node in body:
            if node in driven:
                steps.append(node)
            elif steps and isinstance(steps[-1], list):
                steps[-1].append(node)
            else:
                steps.append([node])
        if len(calls) > 0:
            for step in steps:
                for node in _inputs_of(step if isinstance(step, list) else [step]):
                    if isinstance(step, list) or step.target is call_layer:
                        self._check_crossing(node)
        return steps

    def _check_crossing(self, node: fx.Node) -> None:
        example = example_of(node)
        if node.op != "placeholder":
            if not isinstance(example, (torch.Tensor, torch.SymInt)):
                raise CannotShare(f"{node.name}, which is no tensor or size, is kept across it")
            if free_unbacked_symbols(example):
                raise CannotShare("a size that depends on a tensor's contents is kept across it")
        # A piece is compiled for a fake tensor's final metadata.
        unchanged = node not in self.layouts or self.layouts[node].is_current()
        if type(real := Trace.real_input(node)) in _PLAIN_TENSORS and node.users:
            first, last = Layout.of(real), Layout.of(example)
            unchanged &= first.numbers == tuple(map(hint_of, last.numbers))
            unchanged &= first.requires_grad == last.requires_grad
        if not unchanged:
            raise CannotShare(f"the shape or the requires_grad of {node.name} changes in place")

    def link(self, switchboard: Switchboard) -> Compiled:
        """Compile the pieces in order, each under the modes that it runs in."""
        driver = fx.Graph()
        modes = driver.placeholder("modes")
        values = {node: driver.placeholder(f"input{i}") for i, node in enumerate(self.inputs)}
        switched: dict[fx.Node, Any] = {}

        def value_of(node: fx.Node) -> fx.Node:
            if node not in values:
                values[node] = driver.get_attr(str(node.target))
            return values[node]

        for step in self.steps:
            if isinstance(step, list):
                compiled, inputs, outputs = self._compile_stretch(step)
                call = driver.call_function(_named(compiled), tuple(map(value_of, inputs)))
                for position, node in enumerate(outputs):
                    values[node] = driver.call_function(operator.getitem, (call, position))
            elif step.target is call_layer:
                template = step.meta["stamp"].template
                sizes = self._sizes_for(template.graph.find_nodes(op="placeholder"))
                if template not in self._layers:
                    self._layers[template] = self._compile_layer(template, sizes)
                args = tuple(map(value_of, [*step.args, *sizes]))
                values[step] = driver.call_function(self._layers[template], args)
            elif step.target in MODE_SWITCHES:
                switch = _switch_for(step.target)
                switched[step] = switch(switchboard, *fx.map_arg(step.args, switched.__getitem__))
                values[step] = driver.call_function(
                    switch, (modes, *fx.map_arg(step.args, value_of))
                )
            else:
                values[step] = driver.node_copy(step, value_of)
        driver.output(fx.map_arg(self.graph.output_node().args[0], value_of))
        return fx.GraphModule(self.attributes, driver).forward

    def _sizes_for(self, inputs: Sequence[fx.Node]) -> list[fx.Node]:
        """Like Dynamo's own graphs, a piece gets each symbol of its inputs as an input."""
        examples = [
            x for x in map(example_of, inputs) if isinstance(x, (torch.Tensor, torch.SymInt))
        ]
        given = {expression_of(x) for x in examples if isinstance(x, torch.SymInt)}
        symbols = dict.fromkeys(symbol for x in examples for symbol in free_symbols(x))
        return [self.size_inputs[s] for s in symbols if s in self.size_inputs and s not in given]

    def _compile_stretch(
        self, nodes: list[fx.Node]
    ) -> tuple[Compiled, list[fx.Node], list[fx.Node]]:
        inputs = _inputs_of(nodes)
        inputs = [*self._sizes_for(inputs), *inputs]
        inside = set(nodes)
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        graph = fx.Graph()
        copies = {node: add_input(graph, node) for node in inputs}
        for node in nodes:
            for source in node.all_input_nodes:
                if source not in copies:
                    copies[source] = graph.node_copy(source)
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        gm = fx.GraphModule(self.attributes, graph)
        return self.compiler(gm, [*map(backend_input, inputs)]), inputs, outputs

    def _compile_layer(self, template: Template, sizes: list[fx.Node]) -> Compiled:
        graph = fx.Graph()
        inputs = list(template.graph.find_nodes(op="placeholder"))
        copies = {node: add_input(graph, node) for node in [*inputs, *sizes]}
        graph.output(graph.graph_copy(template.graph, copies))
        gm = fx.GraphModule(template.attributes, graph)
        compiled = self.compiler(gm, [*map(backend_input, [*inputs, *sizes])])
        tensors_of = template.likeness.tensors_of

        def run_layer(layer: torch.nn.Module, *args: Any) -> Sequence[Any]:
            return compiled(*tensors_of(layer), *args)

        return run_layer


_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def _named(compiled: Compiled) -> Compiled:
    """FX can only write a call of something with a name."""

    def run_stretch(*args: Any) -> Sequence[Any]:
        return compiled(*args)

    return run_stretch


def _switch_for(target: Any) -> Callable[..., Any]:
    def switch_mode(switchboard: Switchboard, *args: Any) -> Any:
        return switchboard.run(target, *args)

    return switch_mode


def _inputs_of(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes)
    return list(dict.fromkeys(s for s in sources if s not in inside and s.op != "get_attr"))


def _is_switch(node: fx.Node) -> bool:
    """A node that neither takes nor gives a tensor or a size is there to change global state."""
    if node.op != "call_function" or node.target in CHECKS or "driven" in node.meta:
        return False
    values = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list)
    return not isinstance(example_of(node), values) and not any(
        isinstance(example_of(source), torch.Tensor) for source in node.all_input_nodes
    )
