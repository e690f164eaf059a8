"""Compiling each template and each stretch once, and the driver that runs them in order."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._compat.dynamo import floats as dynamo_floats
from .._compat.dynamo.fakes import backend_input, canonical
from .._compat.dynamo.modes import MODE_SWITCHES, Switchboard
from .._compat.tensors import symbols
from .._compat.tensors.examples import example_of
from ..blocks.flat import flatten_as_it_is, storages_of
from ..blocks.gradients import Gradients, Link
from ..blocks.link import with_strides
from ..blocks.overlaps import guarding_overlaps, written_storages
from ..blocks.scope import call_for_layer
from .cuts import Cuts, cut, inputs_of
from .template import Template, add_input
from .tracer import call_layer
from .values import CannotShare

Compiled = Callable[..., Sequence[Any]]
Compiler = Callable[[fx.GraphModule, list[Any]], Compiled]


def compile_in_pieces(gm: fx.GraphModule, examples: list[Any], compiler: Compiler) -> Compiled:
    calls = gm.graph.find_nodes(op="call_function", target=call_layer)
    if not calls:
        return compiler(gm, examples)
    frame = calls[0].meta["stamp"].frame
    try:
        cuts = cut(gm, calls)
    except CannotShare as reason:
        frame.give_up(set(frame.plan.groups), reason)
    flat = flatten_as_it_is(gm.graph, cuts.attributes.__getitem__)
    remaining = gm.graph.find_nodes(op="call_function", target=call_layer)
    links = {call: _link_of(call) for call in remaining}
    with Switchboard() as switchboard:
        driver = _Linker(gm.graph, cuts, Gradients(flat, links), compiler).link(switchboard)

    def run(*args: Any) -> Sequence[Any]:
        with Switchboard() as switchboard:
            return driver(switchboard, *args)

    by_layers = storages_of(example_of(x) for link in links.values() for x in link.written)
    return guarding_overlaps(run, flat, written_storages(flat) | by_layers)


class _Linker:
    def __init__(
        self, graph: fx.Graph, cuts: Cuts, gradients: Gradients, compiler: Compiler
    ) -> None:
        self._graph = graph
        self._cuts = cuts
        self._compiler = compiler
        self._floats = _floats_in(graph)
        self._misses = gradients.misses
        # By template, and by which of its results are detached.
        self._layers: dict[tuple[Template, frozenset[int]], Compiled] = {}
        self._driver = fx.Graph()
        self._modes = self._driver.placeholder("modes")
        inputs = graph.find_nodes(op="placeholder")
        self._values = {
            node: self._driver.placeholder(f"input{i}") for i, node in enumerate(inputs)
        }
        self._size_inputs = {
            canonical(example_of(node)): node
            for node in inputs
            if isinstance(example_of(node), torch.SymInt)
        }
        # Results of one piece whose strides are checked for the next.
        self._checked: dict[fx.Node, fx.Node] = {}
        self._stride_checks: dict[tuple[Any, ...], Callable[..., torch.Tensor]] = {}

    def link(self, switchboard: Switchboard) -> Compiled:
        """Compile the pieces in order, each under the modes that it runs in."""
        driver, values = self._driver, self._values
        switched: dict[fx.Node, Any] = {}
        for step in self._cuts.steps:
            if isinstance(step, list):
                self._add_stretch(step)
            elif step.target is call_layer:
                values[step] = self._add_layer(step)
            elif step.target in MODE_SWITCHES:
                switch = _switch_for(step.target)
                switched[step] = switch(switchboard, *fx.map_arg(step.args, switched.__getitem__))
                args = fx.map_arg(step.args, self._value)
                values[step] = driver.call_function(switch, (self._modes, *args))
            else:
                values[step] = driver.node_copy(step, self._value)
        driver.output(fx.map_arg(self._graph.output_node().args[0], self._value))
        return fx.GraphModule(self._cuts.attributes, driver).forward

    def _add_stretch(self, nodes: list[fx.Node]) -> None:
        inputs = inputs_of(nodes)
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
        missed = {x for x in outputs if self._misses(example_of(x), nodes[-1])}
        graph.output(tuple(_detached(copies[x]) if x in missed else copies[x] for x in outputs))
        compiled = self._compile(graph, self._cuts.attributes, inputs)

        def run_stretch(*args: Any) -> Sequence[Any]:  # FX only calls what has a name.
            return compiled(*args)

        call = self._driver.call_function(run_stretch, tuple(map(self._argument, inputs)))
        for position, node in enumerate(outputs):
            self._values[node] = self._driver.call_function(operator.getitem, (call, position))

    def _add_layer(self, call: fx.Node) -> fx.Node:
        template: Template = call.meta["stamp"].template
        inputs = template.graph.find_nodes(op="placeholder")
        sizes = self._sizes_for(inputs)
        missed = frozenset(at for at, x in enumerate(example_of(call)) if self._misses(x, call))
        if (template, missed) not in self._layers:
            graph = fx.Graph()
            copies = {node: add_input(graph, node) for node in [*inputs, *sizes]}
            results: Any = graph.graph_copy(template.graph, copies)
            graph.output(tuple(_detached(x) if at in missed else x for at, x in enumerate(results)))
            compiled = self._compile(graph, template.attributes, [*inputs, *sizes])
            tensors_of = template.likeness.tensors_of

            def run_layer(layer: torch.nn.Module, *args: Any) -> Sequence[Any]:
                return call_for_layer(layer, compiled, *tensors_of(layer), *args)

            self._layers[template, missed] = run_layer
        given: list[Any] = [*call.args, *sizes]
        arguments = tuple(map(self._argument, given))
        return self._driver.call_function(self._layers[template, missed], arguments)

    def _compile(
        self, graph: fx.Graph, attributes: dict[str, object], inputs: list[fx.Node]
    ) -> Compiled:
        with dynamo_floats.floats_hidden(self._floats - _floats_in(graph)):
            return self._compiler(fx.GraphModule(attributes, graph), [*map(backend_input, inputs)])

    def _sizes_for(self, inputs: Iterable[fx.Node]) -> list[fx.Node]:
        """Like Dynamo's own graphs, a piece gets each symbol of its inputs as an input."""
        examples = [
            x for x in map(example_of, inputs) if isinstance(x, torch.Tensor | torch.SymInt)
        ]
        given = {canonical(x) for x in examples if isinstance(x, torch.SymInt)}
        used = dict.fromkeys(symbol for x in examples for symbol in free_symbols(x))
        return [self._size_inputs[s] for s in used if s in self._size_inputs and s not in given]

    def _value(self, node: fx.Node) -> fx.Node:
        if node not in self._values:
            self._values[node] = self._driver.get_attr(str(node.target))
        return self._values[node]

    def _argument(self, node: fx.Node) -> fx.Node:
        """A piece is compiled for eager's strides, which another piece's result may lack."""
        example = example_of(node)
        # Dynamo's guards cover the inputs, and a layer's check its own tensors.
        if node.op == "placeholder" or not _has_strides(example):
            return self._value(node)
        if node not in self._checked:
            strides = tuple(map(canonical, example.stride()))
            used = sorted({s for x in strides for s in getattr(x, "free_symbols", ())}, key=str)
            if strides not in self._stride_checks:
                self._stride_checks[strides] = _stride_check(strides, used)
            args = [node, *(self._size_inputs[symbol] for symbol in used)]
            check = self._stride_checks[strides]
            self._checked[node] = self._driver.call_function(check, tuple(map(self._value, args)))
        return self._checked[node]


def _link_of(call: fx.Node) -> Link:
    template: Template = call.meta["stamp"].template
    given: dict[int, Any] = dict(enumerate(call.args[1:], template.own_count))
    sources = [
        [given[at] for at in positions if at in given]
        for positions, result in zip(template.gradient_sources, example_of(call))
        if isinstance(result, torch.Tensor)
    ]
    return Link(sources, [given[at] for at in template.updated if at in given])


def _detached(node: fx.Node) -> fx.Node:
    result = node.graph.call_method("detach", (node,))
    result.meta = {**node.meta, "example_value": example_of(node).detach()}
    return result


def _has_strides(example: Any) -> bool:
    is_tensor = isinstance(example, torch.Tensor)
    return is_tensor and example.layout == torch.strided and not example.is_nested


def _stride_check(strides: tuple[Any, ...], used: list[Any]) -> Callable[..., torch.Tensor]:
    listed = "".join(f"{symbols.python_source(stride)}, " for stride in strides)
    evaluate = eval(f"lambda {', '.join(map(str, used))}: ({listed})", symbols.python_names())

    def check_strides(tensor: torch.Tensor, *sizes: int) -> torch.Tensor:
        wanted = evaluate(*sizes)
        return tensor if tensor.stride() == wanted else with_strides(tensor, wanted)

    return check_strides


def _switch_for(target: Any) -> Callable[..., Any]:
    def switch_mode(switchboard: Switchboard, *args: Any) -> Any:
        return switchboard.run(target, *args)

    return switch_mode


def _floats_in(graph: fx.Graph) -> set[str]:
    floats = (x for x in map(example_of, graph.nodes) if isinstance(x, torch.SymFloat))
    return {name for name in map(dynamo_floats.input_float_name, floats) if name is not None}
