"""Standing in for Dynamo at each call of a repeated layer.

The first layer is traced into a template. Every call, that one too, then becomes a single node of
the outer graph, and a guard checks that the layer is still like the traced one.
"""

import functools
import logging
import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import fx, nn

from .._compat.dynamo.calls import ModuleCall, Variable, has_global_hooks, has_hooks
from .._compat.dynamo.effects import Effects, pending_effects
from .._compat.dynamo.guards import Checks
from .._compat.dynamo.reads import Reals, node_of
from .._compat.dynamo.trace import GraphBreak, Trace, restart
from .._compat.tensors.examples import example_of, storage_of
from . import kv_cache
from .anatomy import addresses_within
from .footprint import of_types
from .groups import Groups
from .likeness import Likeness
from .metadata import Metadata, current_modes, sharing_of, unify
from .template import Template, check_mutable, record
from .values import Built, CannotShare, Values

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Frame:
    """What lasts from one attempt at a frame to the next."""

    plan: Groups
    attempts: Any
    unshared: set[int] = field(default_factory=set)

    def give_up(self, groups: set[int], reason: CannotShare) -> NoReturn:
        names = ", ".join(sorted({type(self.plan.groups[group][0]).__name__ for group in groups}))
        log.info("Tracing each %s by itself, because %s.", names, reason)
        self.unshared |= groups
        restart(self.attempts, f"firesteel traces each {names} by itself")


@dataclass(frozen=True, slots=True)
class LayerCall:
    """One call of a template, as `meta["stamp"]` of its node."""

    template: Template
    frame: Frame
    modes: Hashable
    # The storages of the tensors that this layer passes for itself.
    storages: frozenset[int | None]
    # This call's results and the values made since the last call, as they were at this point.
    earlier: dict[fx.Node, Metadata]


def call_layer(layer: nn.Module, *inputs: Any) -> NoReturn:
    raise AssertionError("The graph is split at this node before it runs.")


class Tracer:
    """Serves one attempt at one frame."""

    def __init__(self, frame: Frame, checks: Checks) -> None:
        self.frame = frame
        self._templates: dict[Hashable, list[Template]] = defaultdict(list)
        self._checks = checks
        # Caches pass by value, so a write to one concerns no other layer.
        self._cache_parts: dict[int, Variable] = {}
        self._keep_alive: list[object] = []
        self._last_stamp: fx.Node | None = None
        self._recording = False

    def handle(self, trace: Trace, call: ModuleCall) -> Variable:
        layer = call.module.value
        group = self.frame.plan.group_of.get(id(layer))
        if (
            group is None
            or self._recording
            or group in self.frame.unshared
            or call.module.source is None
            or not trace.can_be_cut()
            or has_global_hooks()
            or any(map(has_hooks, layer.modules()))
        ):
            return call.trace(call.module, call.args, call.kwargs)
        try:
            return self._share(trace, call, group)
        except CannotShare as reason:
            self.frame.give_up({group}, reason)
        except GraphBreak:
            self.frame.give_up({group}, CannotShare("Dynamo cannot look into its arguments"))

    def _share(self, trace: Trace, call: ModuleCall, group: int) -> Variable:
        layer = call.module.value
        given = Values(trace, kv_cache.slot_index(layer))
        arguments: dict[Any, Variable] = dict(enumerate(call.args))
        arguments.update(call.kwargs)
        form = Built(dict, tuple(arguments), tuple(map(given.take, arguments.values())))
        if any(map(trace.tensor_has_attributes, given.leaves)):
            raise CannotShare("it is given a tensor that carries attributes")
        self._cache_parts.update({id(part): part for part in given.cache_parts})
        effects = pending_effects(trace.tx, given.opaque, self._cache_parts)
        self._keep_alive.append((given.refs, effects))

        examples = given.examples()
        layouts = [Metadata.of(example) for example in examples]
        key = (
            (group, call.checkpointed, form, tuple(given.states)),
            (tuple(layout.key() for layout in layouts), sharing_of(examples)),
            (effects, current_modes(), trace.function_modes()),
        )
        slot = given.slot if given.cache_parts else None
        for template in self._templates[key]:
            if (
                template.likeness.holds_for(slot, layer)
                and template.ties == template.footprint.ties(given)
                and unify(template.inputs, layouts)
            ):
                break
        else:
            self._recording = True
            try:
                template = record(trace, call, given, form, self.frame.plan)
            finally:
                self._recording = False
            if not template.likeness.holds_for(slot, layer):
                raise CannotShare(
                    "it may read an attribute of one of its tensors, or changes as it is traced"
                )
            self._templates[key].append(template)
            log.debug("Traced %s for the layers like it.", type(layer).__name__)
        self._check(trace, call, template, given, effects)
        return self._stamp(trace, call, template, given)

    def _check(
        self, trace: Trace, call: ModuleCall, template: Template, given: Values, effects: Effects
    ) -> None:
        """Refuse a layer that is not as it looks, or whose parts the trace finds elsewhere too."""
        layer, likeness = call.module.value, template.likeness
        # Layers are compared as they really are, and Dynamo defers what the frame stores.
        if effects.stale and not effects.stale.isdisjoint(map(id, likeness.parts_of(layer))):
            raise CannotShare("the model changes it before calling it")
        arguments = Reals(trace.tx).of([leaf for leaf in given.leaves if node_of(leaf)])
        if any(not template.footprint.words.isdisjoint(vars(x.value)) for x in arguments):
            raise CannotShare("it is given a tensor that carries attributes")
        holds = functools.partial(likeness.holds_for, given.slot if given.cache_parts else None)
        inputs = [call.module.source.name]
        for others in filter(None, (template.rivals, of_types(arguments, likeness.handled_types))):
            if not holds(layer, addresses_within(*(other.value for other in others))):
                raise CannotShare("it reaches a part of itself in another way too")
            sources = [other.source.name for other in others if other.source is not None]
            inputs.append(self._checks.value(addresses_within, sources))
        self._checks.add(
            call.module.source, holds, inputs, f"each {type(layer).__name__} is as it was traced"
        )
        given_sources = [x.source.name for x in arguments if x.source is not None]
        if given_sources and any(at < template.own_count for at in template.updated):
            is_apart = functools.partial(_shares_no_memory, likeness)
            meaning = f"no {type(layer).__name__} is given a view of a tensor that it updates"
            self._checks.add(call.module.source, is_apart, [inputs[0], *given_sources], meaning)

    def _stamp(self, trace: Trace, call: ModuleCall, template: Template, given: Values) -> Variable:
        inputs = [*map(trace.node, given.leaves), *template.captured]
        if template.mutates:
            check_mutable(inputs)
        since = (
            trace.graph.nodes if self._last_stamp is None else trace.nodes_after(self._last_stamp)
        )
        earlier = {
            node: Metadata.of(example_of(node))
            for node in since
            if isinstance(example_of(node), torch.Tensor)
        }
        node = trace.add_node(call_layer, trace.add_module_input(call.module), *inputs)
        tensors = template.likeness.tensors_of(call.module.value)
        storages = frozenset(map(storage_of, tensors))
        node.meta["stamp"] = LayerCall(template, self.frame, current_modes(), storages, earlier)
        # The first call keeps the traced results, so that its nodes can go back in the graph.
        results = [out.fresh() if template.uses else out.example for out in template.outputs]
        node.meta["example_value"] = tuple(results)
        template.uses += 1
        for position, result in enumerate(results):
            given.leaves.append(trace.add_value(result, operator.getitem, node, position))
            earlier[trace.node(given.leaves[-1])] = Metadata.of(result)
        self._last_stamp = trace.last_node()
        for write in template.writes:
            given.apply(write)
        return given.make(template.result)


def _shares_no_memory(likeness: Likeness, layer: nn.Module, *given: torch.Tensor) -> bool:
    return {*map(storage_of, given)}.isdisjoint(map(storage_of, likeness.tensors_of(layer)))
