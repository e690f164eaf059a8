"""Spares a layer its comparison with the stand-in, while it is as it was when it last passed."""

import types
import weakref
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from torch import nn

from .._compat.distributed.sharded import placement_types
from .._compat.snapshots import Patience, Snapshot, snapshot_of
from ..runtime.linked import Hop, follow

Paths = Sequence[tuple[Hop, ...]]

# `equivalent` compares these by value too.
_MORE_VALUES = (bytes, slice, types.BuiltinMethodType)


class _Seen(NamedTuple):
    layer: "weakref.ref[nn.Module]"
    patience: Patience
    snapshot: Snapshot | None = None
    slot: int | None = None
    handled: Sequence[int] = ()


class Remembering:
    def __init__(self, compare: Callable[..., bool], parts: Paths, handled: Paths) -> None:
        """The paths lead to all that `compare` reads, and to the parts that others may not hold."""
        self._compare, self._parts, self._handled = compare, parts, handled
        self._seen: dict[int, _Seen] = {}

    def holds_for(self, index: int | None, layer: nn.Module, *others: Set[int]) -> bool:
        seen = self._seen.get(id(layer))
        if seen and seen.snapshot and seen.slot == index and seen.snapshot.holds_for(layer):
            return not others or all(ids.isdisjoint(seen.handled) for ids in others)
        if not self._compare(index, layer, *others):
            return False
        seen = seen or self._meet(layer)
        if seen.patience.is_over():
            parts = [follow(layer, path) for path in self._parts]
            snapshot = snapshot_of(layer, parts, (*_MORE_VALUES, *placement_types()))
            handled = [id(follow(layer, path)) for path in self._handled]
            self._seen[id(layer)] = _Seen(seen.layer, seen.patience, snapshot, index, handled)
        return True

    def _meet(self, layer: nn.Module) -> _Seen:
        known, key = self._seen, id(layer)
        known[key] = seen = _Seen(weakref.ref(layer, lambda _: known.pop(key, None)), Patience())
        return seen
