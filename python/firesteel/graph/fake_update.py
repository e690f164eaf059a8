"""Keeps `node.meta["val"]` right as a graph is edited, by running only what an edit reaches."""

import heapq
import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .._compat.aot.subgraph_calls import subgraph_calls
from .._compat.tensors.fake_ops import (
    FakeTensorMode,
    RestartAnalysis,
    bind_fresh_sizes,
    fake_mode_of,
    faking,
    is_erased,
)
from .._core.graph import EditTracker
from ..errors import CompileError
from ..pytree import tree_leaves
from .metadata import same_layout, same_type, storages_of
from .provenance import origin_of

_MISSING: object = object()


class FakeUpdater:
    """Make one while the metadata is right, edit the graph or its subgraphs, and call `update`."""

    def __init__(self, gm: GraphModule, parent: "FakeUpdater | None" = None) -> None:
        self.gm = gm
        self._parent = parent
        self._tracker = EditTracker()
        self._tracker.scan(gm.graph.nodes)
        self._attributes = self._read_attributes()
        self._children = {
            value: FakeUpdater(value, self)
            for value in self._attributes.values()
            if isinstance(value, GraphModule)
        }
        # The nodes still to run. Those that wait for an input stay here between updates.
        self._stale: set[Node] = set()
        # The subgraphs whose inputs changed in shape or dtype.
        self._retyped: set[GraphModule] = set()
        # Whether the graph changed since its caller last asked.
        self._changed = False

    def update(self) -> list[Node]:
        """Bring the metadata up to date. Returns the nodes left without, for want of an input's."""
        self._find_edits()
        if self._stale:
            self._propagate()
        for gm in self._retyped:
            self._check_callers_agree(gm)
        self._retyped.clear()
        return self._waiting()

    def _waiting(self) -> list[Node]:
        own = sorted(self._stale, key=self._tracker.position)
        return own + [node for child in self._children.values() for node in child._waiting()]

    @cached_property
    def _mode(self) -> FakeTensorMode:
        if self._parent is not None:
            return self._parent._mode
        values = (node.meta.get("val") for node in self.gm.graph.nodes)
        return fake_mode_of(leaf for value in values for leaf in tree_leaves(value))

    def _read_attributes(self) -> dict[Node, object]:
        nodes = self.gm.graph.find_nodes(op="get_attr", sort=False)
        return {node: operator.attrgetter(node.target)(self.gm) for node in nodes}

    def _find_edits(self) -> None:
        nodes = self.gm.graph.nodes
        edited, revalued = self._tracker.scan(nodes)
        self._stale = {node for node in self._stale if not is_erased(node)}
        self._stale.update(edited, revalued, *(node.users for node in revalued))
        for node in edited:
            if node.meta.get("unbacked_bindings"):
                # Tracing gives a repeat of `nonzero(x)` the first one's size, which may now differ.
                self._stale.update(self._calls_like(node))

        before, self._attributes = self._attributes, self._read_attributes()
        known, self._children = self._children, {}
        for node, value in self._attributes.items():
            if before.get(node) is not value:
                self._stale.add(node)
            if isinstance(value, GraphModule) and value not in self._children:
                self._children[value] = known.get(value) or self._adopt(value)
                self._children[value].update()
        changed = {gm for gm, child in self._children.items() if child._take_change()}
        for node, value in self._attributes.items():
            if isinstance(value, GraphModule) and value in changed:
                self._stale.update(node.users)
        self._changed |= bool(self._stale)

    def _adopt(self, gm: GraphModule) -> "FakeUpdater":
        """Follow a subgraph that a pass added. Nothing in it is known to be right."""
        child = FakeUpdater(gm, self)
        child._stale.update(gm.graph.nodes)
        return child

    def _take_change(self) -> bool:
        changed, self._changed = self._changed, False
        if changed:
            self.gm.recompile()  # the caller's op runs the subgraph's generated code
        return changed

    def _calls_like(self, node: Node) -> list[Node]:
        target = node.target if node.op == "call_function" else None
        return self.gm.graph.find_nodes(op=node.op, target=target, sort=False)

    def _propagate(self) -> None:
        position = self._tracker.position
        queue = [(position(node), node) for node in self._stale]
        heapq.heapify(queue)

        def schedule(nodes: Iterable[Node]) -> bool:
            fresh = [node for node in nodes if node not in self._stale]
            self._stale.update(fresh)
            for node in fresh:
                heapq.heappush(queue, (position(node), node))
            return bool(fresh)

        while queue:
            place, node = heapq.heappop(queue)
            absent = [x for x in node.all_input_nodes if self._value(x) is _MISSING]
            if node.op == "output":
                self._stale.remove(node)
                node.meta.pop("val", None)  # its inputs have the values
                self._tracker.accept(node)
            elif schedule(absent):  # they were never edited, but perhaps they can be computed
                heapq.heappush(queue, (place, node))
            else:
                old = node.meta.get("val", _MISSING)
                new = _MISSING if absent else self._compute(node)
                self._store(node, new)
                schedule(self._affected_users(node, old, new))

    def _store(self, node: Node, value: object) -> None:
        node.meta.pop("tensor_meta", None)
        if value is _MISSING:
            node.meta.pop("val", None)
        else:
            self._stale.remove(node)
            if not isinstance(value, GraphModule):
                node.meta["val"] = value
        self._tracker.accept(node)

    def _affected_users(self, node: Node, old: object, new: object) -> Iterable[Node]:
        if old is _MISSING or new is _MISSING or not same_layout(old, new):
            return node.users
        # Only the storage can have moved, and that matters only to what was a view of it.
        left = {before for before, now in zip(storages_of(old), storages_of(new)) if before != now}
        return [
            user for user in node.users if not left.isdisjoint(storages_of(user.meta.get("val")))
        ]

    def _value(self, node: Node) -> Any:
        attribute = self._attributes.get(node)
        return attribute if isinstance(attribute, GraphModule) else node.meta.get("val", _MISSING)

    def _compute(self, node: Node) -> object:
        if node.op == "placeholder":
            return self._value(node)
        if node.op == "get_attr":
            value = self._attributes[node]
            if isinstance(value, torch.Tensor) and not hasattr(value, "fake_mode"):
                return self._mode.from_tensor(value, static_shapes=True)
            return value
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        calls_subgraph = any(isinstance(self._value(x), GraphModule) for x in node.all_input_nodes)
        try:
            if calls_subgraph:
                self._enter_subgraphs(node, args)
            # The fake mode's cache knows a subgraph by its address, not by its contents.
            with faking(self._mode, cached=not calls_subgraph):
                value = self._call(node, args, kwargs)
                bindings = bind_fresh_sizes(self._mode, value, self._own_bindings(node))
        except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
            if isinstance(error, (CompileError, RestartAnalysis)):
                raise
            raise CompileError(
                f"firesteel cannot work out the result of {node.target} (node {node.name}) in the "
                f"edited graph: {error}\n  at {origin_of(node)}"
            ) from error
        node.meta.pop("unbacked_bindings", None)
        if bindings:
            node.meta["unbacked_bindings"] = bindings
        return value

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            args = args[0].detach(), *args[1:]  # it would rewrite its input's metadata
        if callable(node.target):
            return node.target(*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return self.gm.get_submodule(node.target)(*args, **kwargs)

    def _own_bindings(self, node: Node) -> dict[Any, Any]:
        """Find the data-dependent sizes that `node` defines, less those in metadata it copied."""
        bindings = dict(node.meta.get("unbacked_bindings") or {})
        for other in self._calls_like(node) if bindings else ():
            if other is not node and other.users:
                for symbol in other.meta.get("unbacked_bindings") or ():
                    bindings.pop(symbol, None)
        return bindings

    def _enter_subgraphs(self, node: Node, args: Any) -> None:
        """Hand the operands that changed to the placeholders of the node's subgraphs."""
        with faking(self._mode):
            calls = subgraph_calls(node.target, args)
        for gm, operands in calls:
            placeholders = gm.graph.find_nodes(op="placeholder")
            for placeholder, operand in zip(reversed(placeholders), reversed(operands)):
                old = placeholder.meta.get("val", _MISSING)
                if isinstance(operand, torch.Tensor) and not same_layout(operand, old):
                    if old is not _MISSING and not same_type(operand, old):
                        self._retyped.add(gm)
                    placeholder.meta["val"] = operand
                elif old is _MISSING:
                    placeholder.meta["val"] = operand
            self._children[gm].update()
            self._children[gm]._take_change()

    def _check_callers_agree(self, gm: GraphModule) -> None:
        """Refuse a subgraph that is given operands of two types, as it has one set of metadata."""
        placeholders = gm.graph.find_nodes(op="placeholder")
        handles = [handle for handle, value in self._attributes.items() if value is gm]
        for caller in (user for x in handles for user in x.users if user not in self._stale):
            with faking(self._mode):
                calls = subgraph_calls(caller.target, map_arg(caller.args, self._value))
            operands = next((operands for callee, operands in calls if callee is gm), ())
            for placeholder, operand in zip(reversed(placeholders), reversed(operands)):
                expected = placeholder.meta.get("val")
                if isinstance(operand, torch.Tensor) and not same_type(operand, expected):
                    raise CompileError(
                        f"After an edit, {caller.name} and another node call one subgraph with "
                        "operands of different shapes or dtypes. Give one of them a copy of the "
                        f"subgraph.\n  at {origin_of(caller)}"
                    )
