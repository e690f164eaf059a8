"""Tracing one layer into a graph that serves every layer like it."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from .._compat.distributed.sharded import is_group_or_mesh
from .._compat.dynamo.calls import ModuleCall
from .._compat.dynamo.effects import pending_effects
from .._compat.dynamo.fakes import known_contents
from .._compat.dynamo.loading import global_named, links_of
from .._compat.dynamo.reads import Reads, Real, Reals
from .._compat.dynamo.shape_guards import guards_on_contents
from .._compat.dynamo.streams import has_own_stream, stream_op
from .._compat.dynamo.switches import is_switch
from .._compat.dynamo.trace import RESTARTS, Trace
from .._compat.tensors import symbols
from .._compat.tensors.examples import example_of, storage_of, version_of
from ..blocks.flat import flatten_as_it_is
from ..blocks.gradients import inputs_behind
from ..blocks.layers import Template, add_input, memory_of
from ..profiling.scope import TRACED_LAYER
from ..pytree import tree_leaves
from . import kv_cache
from .footprint import Footprint, footprint_of, of_types
from .groups import Groups
from .likeness import Likeness, likeness_to
from .lookups import lookups_in
from .metadata import Metadata, current_modes, sharing_of
from .recipe import LayerRecipe
from .stand_in import Peers, StandIn
from .values import Built, CannotShare, Form, Values, Write


@dataclass(eq=False, slots=True)
class LayerTrace:
    """A template, with all that says which calls it fits and what else a call does.

    The template takes the layer's tensors, then the call's leaves, then `captured`.
    """

    template: Template
    likeness: Likeness
    footprint: Footprint
    # The objects that the trace handled and that could be, or hold, a part of a real layer.
    rivals: list[Real]
    # `footprint.ties` of the traced call.
    ties: tuple[int | None, ...]
    inputs: list[Metadata]
    # Nodes of the outer graph that every layer reads, such as a global tensor.
    captured: list[fx.Node]
    outputs: list[Metadata]
    result: Form
    writes: list[Write]
    # The global that holds its stand-in, and how another process makes that.
    global_name: str
    recipe: LayerRecipe
    # The `id` of each collection that was hidden from the trace, which so did not read it.
    hidden: frozenset[int] = frozenset()
    uses: int = 0


def argument(value: Any) -> Any:
    """Marks a value as one that the layer was given, apart from other ways to reach it."""
    return value


def record(
    trace: Trace, call: ModuleCall, given: Values, form: Built, plan: Groups, hides_index: bool
) -> LayerTrace:
    """Trace the call on a stand-in, and move the nodes that this adds to a graph of their own."""
    layer = call.module.value
    peers = plan.groups[plan.group_of[id(layer)]]
    copies = Peers(layer, peers, {*plan.group_of, *plan.holders}).owns
    stand_in = StandIn(layer, copies, with_hooks=call.way != "forward")
    try:
        return _Recording(trace, stand_in, given).run(call, form, plan, hides_index)
    finally:
        stand_in.release()


class _Recording:
    def __init__(self, trace: Trace, stand_in: StandIn, given: Values) -> None:
        self.trace = trace
        self.stand_in = stand_in
        self.given = given

    def run(self, call: ModuleCall, form: Built, plan: Groups, hides_index: bool) -> LayerTrace:
        trace, stand_in, given = self.trace, self.stand_in, self.given
        index = None
        if hides_index:
            counts = given.slot_counts
            known = [count for count in counts if count is not None]
            bound = min(known) if counts and known == counts else None
            index = kv_cache.OwnIndex(bound)
            kv_cache.hide_index(stand_in.module, index)

        inputs = [Metadata.of(example) for example in given.examples()]
        mark = trace.last_node()
        marked = [
            trace.add_value(layout.example, argument, trace.node(leaf))
            for leaf, layout in zip(given.leaves, inputs)
        ]
        versions = {node: _version(node) for node in trace.graph.nodes}
        own = given.copy(marked)
        reads = Reads(trace.tx)
        module = trace.wrap_guarded(TRACED_LAYER, stand_in.module)
        strictness = trace.stopping_at_type_errors() if hides_index else nullcontext()
        with lookups_in(stand_in.modules) as looked_up, strictness:
            returned = self._trace_call(call, module, own, form, reads)
            new = {*trace.nodes_after(mark)}
            footprint = footprint_of(reads, Reals(trace.tx), stand_in, module, looked_up, new, plan)
        result = own.take(returned, result=True)
        writes = own.find_writes()
        if set(given.new_slots) - {write.ref for write in writes}:
            raise CannotShare("it leaves its slot of the cache unused")

        added = list(trace.nodes_after(mark))
        arguments, body = added[: len(marked)], added[len(marked) :]
        results = [trace.node(leaf) for leaf in own.leaves[len(marked) :]]
        body = _with_attributes(body)
        inside = {*arguments, *body}
        used = [source for node in body for source in node.all_input_nodes] + results
        outside = list(dict.fromkeys(node for node in used if node not in inside))
        state = [node for node in outside if self._is_own(node)]
        captured = [node for node in outside if not self._is_own(node)]
        sources = [*state, *arguments, *captured]
        versions = trace.first_versions() | versions
        updated = frozenset(at for at, x in enumerate(sources) if _version(x) != versions.get(x))

        if not reads.drop_tensor_guards([*filter(self._is_own, trace.inputs())]):
            raise CannotShare("it reads an attribute of one of its tensors")
        _check_graph(trace, body, state, captured, results, sources)
        _check_contents_unused([*filter(self._is_own, trace.inputs()), *arguments], body)
        if not all(layout.is_current() for layout in inputs):
            raise CannotShare("it changes the shape or the requires_grad of an argument")
        if updated:
            check_mutable(sources)
            if any(storage_of(example_of(node)) is None for node in state):
                raise CannotShare("it updates a tensor in place, and has one of a subclass")
        tensors: list[Any] = [trace.real_input(node) for node in state]
        likeness = likeness_to(stand_in, footprint, tensors, bool(updated))
        graph = _copy_graph(sources, body, results)
        attributes = {
            node.target: trace.graph_attribute(node.target)
            for node in body
            if isinstance(node.target, str) and node.op in ("get_attr", "call_module")
        }
        if any(id(value) in stand_in.own for value in attributes.values()):
            raise CannotShare("Dynamo makes a part of it a constant of the graph")
        if any(map(_reaches_past_its_graph, _with_subgraphs(body, attributes))):
            raise CannotShare("it sets one of torch's global switches, or uses a stream")
        gradient_sources = _gradient_sources(graph, attributes, [*map(example_of, results)])
        recorded = LayerTrace(
            template=Template(graph, attributes, likeness.tensor_paths, gradient_sources, updated),
            likeness=likeness,
            footprint=footprint,
            rivals=of_types(footprint.others, likeness.handled_types, stand_in.own),
            ties=footprint.ties(given),
            inputs=inputs,
            captured=captured,
            outputs=[Metadata.of(example_of(node)) for node in results],
            result=result,
            writes=writes,
            global_name=str(global_named(links_of(module.source)[0])),
            recipe=LayerRecipe.of(
                call.module.source, stand_in, index, footprint, tensors, bool(updated)
            ),
        )
        trace.erase(added)
        return recorded

    def _trace_call(
        self, call: ModuleCall, module: Any, own: Values, form: Built, reads: Reads
    ) -> Any:
        trace = self.trace
        values = [own.make(item) for item in form.items]
        args = [value for key, value in zip(form.keys, values) if isinstance(key, int)]
        kwargs = {key: value for key, value in zip(form.keys, values) if isinstance(key, str)}
        before = pending_effects(trace.tx, own.opaque, ()), current_modes()
        try:
            with (
                trace.self_contained(),
                trace.hiding_from_builtins(kv_cache.OwnIndex),
                reads.noting(),
            ):
                result = call.trace(module, args, kwargs)
        except RESTARTS:
            raise
        except Exception as error:
            # If the layer is at fault and not the stand-in, the next attempt reports it.
            summary = str(error).strip().partition("\n")[0]
            raise CannotShare(f"its trace stops at {type(error).__name__}: {summary}") from error
        if (pending_effects(trace.tx, own.opaque, ()), current_modes()) != before:
            raise CannotShare("it changes Python state")
        return result

    def _is_own(self, node: fx.Node) -> bool:
        return id(self.trace.real_input(node)) in self.stand_in.own


def _gradient_sources(
    graph: fx.Graph, attributes: dict[str, object], results: list[Any]
) -> list[frozenset[int]]:
    """This is asked at once, before the model can change an example's history."""
    if not any(getattr(result, "requires_grad", False) for result in results):
        return [frozenset()] * len(results)
    return inputs_behind(flatten_as_it_is(graph, attributes.__getitem__), results)


def _version(node: fx.Node) -> int | None:
    example = example_of(node)
    return version_of(example) if isinstance(example, torch.Tensor) else None


def _with_attributes(body: list[fx.Node]) -> list[fx.Node]:
    """Add the constants of the graph that were first read before this call."""
    read = (source for node in body for source in node.all_input_nodes)
    return list(dict.fromkeys([*(node for node in read if node.op == "get_attr"), *body]))


def _with_subgraphs(body: list[fx.Node], attributes: dict[str, object]) -> list[fx.Node]:
    outermost = (x for x in attributes.values() if isinstance(x, fx.GraphModule))
    modules = (x for gm in outermost for x in gm.modules() if isinstance(x, fx.GraphModule))
    return [*body, *(node for gm in modules for node in gm.graph.nodes)]


def _reaches_past_its_graph(node: fx.Node) -> bool:
    return is_switch(node) or stream_op(node) is not None or has_own_stream(node)


def _check_graph(
    trace: Trace,
    body: list[fx.Node],
    state: list[fx.Node],
    captured: list[fx.Node],
    results: list[fx.Node],
    sources: list[fx.Node],
) -> None:
    if any(node.meta.get("unbacked_bindings") for node in body):
        raise CannotShare("a size or a number in it depends on a tensor's contents")
    for node in sources:
        example = example_of(node)
        if is_group_or_mesh(example):
            continue
        if not isinstance(example, (torch.Tensor, torch.SymInt)) or trace.is_made_per_call(node):
            raise CannotShare(f"it reads {node.name}, which is no tensor or size")
        if free_unbacked_symbols(example):
            raise CannotShare("the size of an argument depends on a tensor's contents")
    if any(free_symbols(example_of(node)) for node in state):
        raise CannotShare("one of its own tensors has a dynamic shape")
    taken = memory_of([x for x in map(example_of, sources) if isinstance(x, torch.Tensor)])
    kinds: dict[int | None, object] = {}
    for example in map(example_of, results):
        if isinstance(example, torch.Tensor):
            if storage_of(example) in taken:
                raise CannotShare("a result is a view of an input")
            kind = example.dtype, example.requires_grad
            if kinds.setdefault(storage_of(example), kind) != kind:
                raise CannotShare("two results share memory but not their dtype or their history")
            if (example.is_leaf and example.requires_grad) or known_contents(example) is not None:
                raise CannotShare("a result is a constant or a new leaf")
            if example.is_conj() or example.is_neg():
                raise CannotShare("a result is a conjugated or negated view")


def _check_contents_unused(inputs: list[fx.Node], body: list[fx.Node]) -> None:
    """Dynamo knows the number in a 0-d input, and traces on with that of this one layer."""
    scalars = (symbols.contents_of(example_of(node)) for node in inputs)
    known = {
        symbol
        for scalar in scalars
        if isinstance(scalar, symbols.Symbolic)
        for symbol in symbols.original_expression(scalar).free_symbols
    }
    if not known:
        return
    values = (x for node in body for x in tree_leaves(example_of(node)))
    used = {
        s for x in values if isinstance(x, torch.Tensor | symbols.Symbolic) for s in free_symbols(x)
    }
    if known & used.union(*(about for _, about in guards_on_contents(since=0))):
        raise CannotShare("it uses a tensor's contents as a number")


def check_mutable(inputs: list[fx.Node]) -> None:
    """An in-place update is compiled for inputs that do not overlap."""
    examples = [x for x in map(example_of, inputs) if isinstance(x, torch.Tensor)]
    if len(set(sharing_of(examples))) < len(examples):
        raise CannotShare("it updates an input in place, and its inputs overlap")


def _copy_graph(sources: list[fx.Node], body: list[fx.Node], results: list[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies = {node: add_input(graph, node) for node in sources}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return graph
