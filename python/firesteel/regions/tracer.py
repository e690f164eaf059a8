"""Standing in for Dynamo at each call of a repeated layer.

The first layer is traced into a template. Every call, that one too, then becomes a single node of
the outer graph, and a guard checks that the layer is still like the traced one.
"""

import functools
import itertools
import logging
import operator
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import nn

from .._compat.dynamo.calls import ModuleCall
from .._compat.dynamo.effects import Collections, Effects, pending_effects
from .._compat.dynamo.guards import Checks
from .._compat.dynamo.reads import Reals, node_of
from .._compat.dynamo.trace import GraphBreak, Trace
from .._compat.dynamo.variables import Variable
from .._compat.modules.tables import has_global_hooks, hooks_of
from .._compat.tensors.examples import storage_of
from ..blocks.layers import LAYER_CALL, LayerCall, call_layer, memory_of
from ..runtime.linked import follow
from . import kv_cache
from .anatomy import addresses_within
from .footprint import of_types
from .frame import Frame
from .likeness import Path
from .metadata import Metadata, current_modes, fresh_results, sharing_of, unify
from .template import LayerTrace, check_mutable, record
from .values import Built, CannotShare, Values

log = logging.getLogger(__name__)


class Tracer:
    """Serves one attempt at one frame."""

    def __init__(self, frame: Frame, checks: Checks) -> None:
        self.frame = frame
        self._traces: dict[Hashable, list[LayerTrace]] = defaultdict(list)
        # The groups of which a layer has become a node.
        self._shared: set[int] = set()
        self._checks = checks
        # Caches pass by value, so a write to one concerns no other layer.
        self._cache_parts: dict[int, Variable] = {}
        self._keep_alive: list[object] = []
        self._call_numbers = itertools.count()
        # The layer whose hooks Dynamo is tracing, around the `forward` that is to be shared.
        self._hooked: nn.Module | None = None

    @property
    def by_global(self) -> dict[str, LayerTrace]:
        """Each trace, by the name of the global that holds its stand-in."""
        return {known.global_name: known for found in self._traces.values() for known in found}

    def handle(self, trace: Trace, call: ModuleCall, group: int) -> Variable:
        frame, layer = self.frame, call.module.value
        if not trace.can_be_cut():
            if layer is self._hooked:  # Its own `__call__` has gone into a checkpoint.
                frame.hooks_inside.add(group)
                frame.start_again("firesteel traces a layer with its hooks")
            return call.trace(call.module, call.args, call.kwargs)
        has_hooks = bool(hooks_of(layer)) or has_global_hooks()
        if call.way == "call" and has_hooks and group not in frame.hooks_inside:
            outer, self._hooked = self._hooked, layer
            try:
                return call.trace(call.module, call.args, call.kwargs)
            finally:
                self._hooked = outer
        try:
            return self._share(trace, call, group)
        except CannotShare as reason:
            if group in self._shared:
                frame.set_apart(layer, str(reason))
            frame.give_up({group}, str(reason))
        except GraphBreak:
            frame.give_up({group}, "Dynamo cannot look into its arguments")

    def _share(self, trace: Trace, call: ModuleCall, group: int) -> Variable:
        layer = call.module.value
        given = Values(trace, kv_cache.slot_index(layer))
        arguments: dict[int | str, Variable] = dict(enumerate(call.args))
        arguments.update(call.kwargs)
        form = Built(dict, tuple(arguments), tuple(map(given.take, arguments.values())))
        if any(map(trace.tensor_has_attributes, given.leaves)):
            raise CannotShare("it is given a tensor that carries attributes")
        self._cache_parts.update({id(part): part for part in given.cache_parts})
        effects = pending_effects(trace.tx, given.opaque, self._cache_parts)
        # Hooks collect each layer's result, which would tell every call from the last.
        collected = Collections(
            effects.variables if self.frame.hides_collections else (), given.refs
        )
        if hidden := collected.identities:
            self._keep_alive.append(effects)
            effects = pending_effects(trace.tx, given.opaque, {*self._cache_parts, *hidden})
        try:
            with collected.hidden():
                known = self._trace_for(trace, call, group, given, form, effects, hidden)
        finally:
            if collected.were_used:
                self.frame.hides_collections = False
                self.frame.start_again("firesteel lets a layer see what the model collects")
        self._keep_alive.append((given.refs, effects))
        self._check(trace, call, known, given, effects)
        return self._add_call(trace, call, known, given, group)

    def _trace_for(
        self,
        trace: Trace,
        call: ModuleCall,
        group: int,
        given: Values,
        form: Built,
        effects: Effects,
        hidden: frozenset[int],
    ) -> LayerTrace:
        """Find the trace that fits this call, or make one."""
        layer, examples = call.module.value, given.examples()
        inputs = [Metadata.of(example) for example in examples]
        key = (
            (group, call.way, form, tuple(given.states)),
            (tuple(x.key() for x in inputs), sharing_of(examples)),
            (effects, current_modes(), trace.function_modes()),
        )
        for known in self._traces[key]:
            if (
                known.likeness.holds_for(given.slot, layer)
                and known.footprint.reached.keys().isdisjoint(hidden - known.hidden)
                and known.ties == known.footprint.ties(given)
                and unify(known.inputs, inputs, known.footprint.asks_for_leaves)
            ):
                return known
        known = self._record(trace, call, group, given, form)
        if not known.likeness.holds_for(given.slot, layer):
            raise CannotShare(
                "it may read an attribute of one of its tensors, or changes as it is traced"
            )
        known.hidden = hidden
        self._traces[key].append(known)
        log.debug("Traced %s for the layers like it.", type(layer).__name__)
        return known

    def _record(
        self, trace: Trace, call: ModuleCall, group: int, given: Values, form: Built
    ) -> LayerTrace:
        """With no cache, a layer may still hand its index to a function that ignores it."""
        frame, has_cache = self.frame, bool(given.cache_parts)
        is_a_try = not has_cache and given.slot is not None and group not in frame.shows_index
        frame.is_recording = True
        try:
            return record(trace, call, given, form, frame.plan, has_cache or is_a_try)
        except CannotShare:
            if not is_a_try:
                raise
            frame.shows_index.add(group)
            frame.start_again("firesteel lets a layer see its index")
        finally:
            frame.is_recording = False

    def _check(
        self, trace: Trace, call: ModuleCall, known: LayerTrace, given: Values, effects: Effects
    ) -> None:
        """Refuse a layer that is not as it looks, or whose parts the trace finds elsewhere too."""
        layer, likeness, template = call.module.value, known.likeness, known.template
        # Layers are compared as they really are, and Dynamo defers what the frame stores.
        parts = (follow(layer, path) for path in likeness.part_paths)
        if effects.stale and not effects.stale.isdisjoint(map(id, parts)):
            raise CannotShare("the model changes it before calling it")
        arguments = Reals(trace.tx).of([leaf for leaf in given.leaves if node_of(leaf)])
        if any(not known.footprint.words.isdisjoint(vars(x.value)) for x in arguments):
            raise CannotShare("it is given a tensor that carries attributes")
        inputs = [call.module.source.name]
        for others in filter(None, (known.rivals, of_types(arguments, likeness.handled_types))):
            if not likeness.holds_for(
                given.slot, layer, addresses_within(*(x.value for x in others))
            ):
                raise CannotShare("it reaches a part of itself in another way too")
            sources = [other.source.name for other in others if other.source is not None]
            inputs.append(self._checks.value(addresses_within, sources))
        holds = functools.partial(likeness.guard, given.slot)
        self._checks.add(
            call.module.source, holds, inputs, f"each {type(layer).__name__} is as it was traced"
        )
        given_sources = [x.source.name for x in arguments if x.source is not None]
        if given_sources and any(at < len(template.paths) for at in template.updated):
            is_apart = functools.partial(_shares_no_memory, template.paths)
            meaning = f"no {type(layer).__name__} is given a view of a tensor that it updates"
            self._checks.add(call.module.source, is_apart, [inputs[0], *given_sources], meaning)

    def _add_call(
        self, trace: Trace, call: ModuleCall, known: LayerTrace, given: Values, group: int
    ) -> Variable:
        template, inputs = known.template, [*map(trace.node, given.leaves), *known.captured]
        if template.updated:
            check_mutable(inputs)
        layer = trace.add_module_input(call.module)
        node = trace.add_node(call_layer, layer, *inputs, number=next(self._call_numbers))
        name, real = call.module.source.name, weakref.ref(call.module.value)
        node.meta[LAYER_CALL] = LayerCall(template, name, real, group, self.frame.give_up)
        # The first call keeps the traced results, so that its nodes can go back in the graph.
        results = fresh_results(known.outputs) if known.uses else [x.example for x in known.outputs]
        node.meta["example_value"] = tuple(results)
        known.uses += 1
        self._shared.add(group)
        for position, result in enumerate(results):
            given.leaves.append(trace.add_value(result, operator.getitem, node, position))
        for write in known.writes:
            given.apply(write)
        return given.make(known.result)


def _shares_no_memory(paths: Sequence[Path], layer: nn.Module, *given: torch.Tensor) -> bool:
    return memory_of([follow(layer, path) for path in paths]).isdisjoint(map(storage_of, given))
