"""Skips the guards on a frame's modules while a snapshot shows that those have not changed.

Dynamo's guards are a tree, with a node for each object that they read. Most of a model's nodes
only look into modules' tables. A copy of the tree has a snapshot in place of those, and the whole
tree decides whenever that copy fails.
"""

import copy
import functools
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import DictGuardManager, RootGuardManager
from torch._dynamo.guards import GuardManagerWrapper

from ...context.collector import collection_postponed
from ..snapshots import VALUE_TYPES, Patience, snapshot_of
from .guards import Interrupts, interruptible

Node = Any

# A smaller tree is as quick as the way around it.
_FEWEST_NODES = 150
_CONTAINERS = (dict, OrderedDict, list, tuple)
# The ways to a child that only read a pointer, by the names of their classes.
_INTO_A_MODULE = ("GetGenericDictGuardAccessor",)
_INTO_A_CONTAINER = (*[f"{kind}GetItemGuardAccessor" for kind in ("Dict", "List", "Tuple")], None)
_STRING_KEY = re.compile(r"DictGetItemGuardAccessor\('(\w+)'\)")
# The guards whose verdict follows from what a snapshot records.
_ON_ANYTHING = ("TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NOT_NONE")
_ON_A_CONTAINER = ("DICT_LENGTH", "DICT_CONTAINS", "LENGTH_CHECK")
_ALL_DISTINCT = "NO_TENSOR_ALIASING"
# Older versions of torch look for a mark of dynamic sizes as for any attribute.
_ON_A_TENSOR = ("TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD", "NO_HASATTR", _ALL_DISTINCT)


def add_shortcut(guards: Any, interrupts: Interrupts) -> None:
    """Gives a frame's guards another root, before Dynamo first runs them."""
    if next(islice(_nodes(guards.root), _FEWEST_NODES, None), None) is None:
        return
    whole = copy.copy(guards)
    shortcut, root = _Shortcut(whole.root), RootGuardManager()
    root.add_lambda_guard(interruptible(shortcut.passes, interrupts), ["all guards hold"], None)
    guards.__class__ = _Rerooted
    vars(guards).update(root=root, whole=whole, shortcut=shortcut)


class _Rerooted(GuardManagerWrapper):
    """Whatever explains or compares guards sees the whole tree."""

    whole: GuardManagerWrapper
    shortcut: "_Shortcut"

    def __str__(self) -> str:
        return str(self.whole)

    def check_verbose(self, x: Any) -> Any:
        self.shortcut.dispatch_keys = None
        return self.whole.check_verbose(x)

    def collect_diff_guard_sources(self) -> Any:
        self.whole.diff_guard_sources = self.diff_guard_sources
        return self.whole.collect_diff_guard_sources()

    def clone_with_chosen_sources(self, chosen_sources: Any) -> RootGuardManager:
        return self.whole.clone_with_chosen_sources(chosen_sources)


class _Shortcut:
    def __init__(self, whole: RootGuardManager) -> None:
        self._whole = whole
        self._pruned: RootGuardManager | None = None
        self._patience = Patience()
        # A copy's guards on tensors go by the thread's keys as the whole tree last saw them.
        self.dispatch_keys: tuple[int, int] | None = None

    def passes(self, frame_locals: object) -> bool:
        keys = (
            torch._C._dispatch_tls_local_include_set().raw_repr(),
            torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        )
        pruned = self._pruned if keys == self.dispatch_keys else None
        if pruned is not None and pruned.check(frame_locals):
            return True
        is_untried = pruned is None and self._pruned is not None
        self.dispatch_keys = keys
        if not self._whole.check(frame_locals):
            return False
        if not is_untried and self._patience.is_over():
            # An error would read as a failed guard, and have the frame compiled again.
            with suppress(LookupError, RuntimeError, ValueError), collection_postponed():
                self._pruned = _pruned(self._whole, frame_locals)
        return True


def _pruned(whole: RootGuardManager, frame_locals: object) -> RootGuardManager | None:
    survey = _Survey(_values_in(whole, frame_locals))
    survey.search(whole)
    if 2 * len(survey.settled) < len(survey.values):
        return None
    snapshots = {
        node.get_source(): snapshot_of(survey.values[node], parts)
        for node, parts in survey.models.items()
    }
    if not snapshots or None in snapshots.values() or len(snapshots) < len(survey.models):
        return None
    pruned = whole.clone_manager(lambda node: node not in survey.settled)
    for node in _nodes(pruned):
        if isinstance(node, DictGuardManager):
            continue
        source = node.get_source()
        checks: list[Any] = [own.holds_for] if (own := snapshots.get(source)) else []
        if _ALL_DISTINCT in _guard_names(node):
            # The tensors that it was told apart from have left the tree.
            checks += [x.lacks for x in snapshots.values() if x is not None]
        for check in checks:
            node.add_lambda_guard(check, [f"{source} is as it was"], None)
    return pruned if pruned.check(frame_locals) else None


class _Survey:
    """Finds the outermost modules, and the nodes below them that a snapshot can stand for."""

    def __init__(self, values: dict[Node, object]) -> None:
        self.values = values
        self.settled: set[Node] = set()
        # What the snapshot of each has to look into.
        self.models: dict[Node, list[object]] = {}

    def search(self, node: Node) -> None:
        if issubclass(type(self.values.get(node)), nn.Module):
            parts: list[object] = []
            self._settle_below(node, parts)
            if parts:
                self.models[node] = parts
        else:
            for _, child in _children(node):
                self.search(child)

    def _settle_below(self, node: Node, parts: list[object]) -> bool:
        """Says whether all of a node's children are settled."""
        value, are_all = self.values[node], True
        ways: tuple[str | None, ...] = _INTO_A_CONTAINER if type(value) in _CONTAINERS else ()
        ways = _INTO_A_MODULE if issubclass(type(value), nn.Module) else ways
        count = len(self.settled)
        for way, child in _children(node):
            is_read = way in ways and child in self.values
            if is_read and self._settle_below(child, parts) and self._has_plain_guards(child):
                self.settled.add(child)
                if not _is_constant(self.values[child]):
                    parts.append(self.values[child])
            else:
                are_all = False
        if len(self.settled) > count:
            parts.append(value)
        return are_all

    def _has_plain_guards(self, node: Node) -> bool:
        value, known = self.values[node], [*_ON_ANYTHING]
        if type(value) in _CONTAINERS:
            known += _ON_A_CONTAINER
        if type(value) in (torch.Tensor, nn.Parameter):
            known += _ON_A_TENSOR
        if _is_constant(value):
            known += ["EQUALS_MATCH"]
        return all(name in known for name in _guard_names(node))


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, *VALUE_TYPES)


def _values_in(whole: RootGuardManager, frame_locals: object) -> dict[Node, object]:
    """Runs a copy of the tree, in which each node notes its object."""
    noted: dict[Node, object] = {}

    def note(node: Node, value: object) -> bool:
        noted[node] = value
        return True

    probe, nodes = whole.clone_manager(lambda _: True), [*_nodes(whole)]
    for node, twin in [*zip(nodes, _nodes(probe), strict=True)][1:]:
        if not isinstance(twin, DictGuardManager):
            twin.add_lambda_guard(functools.partial(note, node), [], None)
    try:
        values = dict(noted) if probe.check(frame_locals) else {}
    finally:
        noted.clear()  # torch 2.11 never frees a copy.
    # A node that guards the order of a dict takes no such guard, but the way to it names its key.
    for node in nodes:
        if type(table := values.get(node)) is dict:
            for way, child in zip(node.get_accessors(), node.get_child_managers()):
                if child not in values and (key := _STRING_KEY.fullmatch(way.repr())):
                    values[child] = table[key[1]]
    return values


def _nodes(root: Node) -> Iterator[Node]:
    todo = [root]
    while todo:
        yield (node := todo.pop())
        todo += [child for _, child in _children(node)]


def _children(node: Node) -> list[tuple[str | None, Node]]:
    """Lists each child with the name of the way to it. A dict's entries by position have none."""
    ways = [type(accessor).__name__ for accessor in node.get_accessors()]
    found: list[tuple[str | None, Node]] = [*zip(ways, node.get_child_managers())]
    if isinstance(node, DictGuardManager):
        entries = sorted(node.get_key_value_managers().items())
        found += [(None, child) for _, pair in entries for child in pair if child is not None]
    return found


def _guard_names(node: Node) -> list[str]:
    return [type(guard).__name__ for guard in node.get_leaf_guards()]
