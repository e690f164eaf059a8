"""Computes what a frozen program needs of its weights, and keeps that until they change.

It runs once, so it calls ATen's kernels and costs no time to compile.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.runtime import mark_boxed
from .replay import Boxed
from .stamps import Stamp
from .tensors import conform, require_memory

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


@dataclass(frozen=True, slots=True)
class Slot:
    """A value of a recipe. Its weights come first, and then the result of each instruction."""

    number: int


class Instruction(NamedTuple):
    target: Any  # A function, or something that loads as one.
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    layout: Layout | None  # Of a result that is one strided tensor.


@dataclass(frozen=True, slots=True)
class Recipe:
    weights: tuple[int, ...]  # Positions among the program's inputs.
    layouts: tuple[Layout | None, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Slot, ...]

    def compute(self, weights: Sequence[Tensor]) -> list[Tensor]:
        values: list[Any] = list(weights)
        with torch.no_grad():
            for target, args, kwargs, layout in self.instructions:
                function = target if callable(target) else target.load()
                keywords = {name: _filled(x, values) for name, x in kwargs.items()}
                value = function(*_filled(args, values), **keywords)
                values.append(conform(value, *layout, "a frozen weight") if layout else value)
        return [values[slot.number] for slot in self.results]


def _filled(argument: object, values: list[Any]) -> Any:
    if isinstance(argument, tuple):
        return [_filled(item, values) for item in argument]
    return values[argument.number] if isinstance(argument, Slot) else argument


@dataclass(frozen=True, slots=True, weakref_slot=True)
class _Entry:
    results: list[Tensor]
    identities: tuple[int, ...]
    stamp: Stamp
    # Each removes the entry when a weight's memory is freed.
    watches: list["weakref.ref[torch.UntypedStorage]"]


class Memo:
    """The results of one recipe, for each set of weights that is alive.

    It needs no lock: threads that miss together compute equal results, and one of them is kept.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._entries: dict[Hashable, _Entry] = {}  # By the weights' memory.
        self._keys: dict[tuple[int, ...], Hashable] = {}  # By their identities, which is quicker.

    def results(self, weights: list[Tensor]) -> list[Tensor]:
        return self.entry(weights).results

    def entry(self, weights: list[Tensor]) -> _Entry:
        identities = tuple(map(id, weights))
        if (found := self._kept(self._keys.get(identities), weights)) is not None:
            return found
        key = tuple([(id(x.untyped_storage()), x.storage_offset()) for x in weights])
        if (found := self._kept(key, weights)) is None:
            return self._renew(key, weights)
        self._keys[identities] = key
        return found

    def _kept(self, key: Hashable, weights: list[Tensor]) -> _Entry | None:
        entry = self._entries.get(key)
        return entry if entry is not None and entry.stamp.holds_for(weights) else None

    def _forget(self, key: Hashable) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._keys.pop(entry.identities, None)

    def _renew(self, key: Hashable, weights: list[Tensor]) -> _Entry:
        self._forget(key)
        require_memory(*weights)
        own = weakref.ref(self)

        def forget(_: object) -> None:
            if (memo := own()) is not None:
                memo._forget(key)

        # Stamped first, so that a write during the computation is seen by the next call.
        stamp = Stamp.of(weights)
        watches = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        entry = _Entry(self._recipe.compute(weights), tuple(map(id, weights)), stamp, watches)
        self._entries[key], self._keys[entry.identities] = entry, key
        return entry


class JointMemo:
    """Gives the results of several recipes, after one check of all the weights that it last saw."""

    def __init__(self, memos: Sequence[Memo], counts: Sequence[int]) -> None:
        """Each recipe takes so many weights."""
        self._parts = [*zip(memos, starmap(slice, pairwise(accumulate(counts, initial=0))))]
        self._last: tuple[Stamp, list[weakref.ref[_Entry]]] | None = None

    def results(self, weights: list[Tensor]) -> list[Tensor]:
        if (last := self._last) is not None:
            alive = [entry for reference in last[1] if (entry := reference())]
            if len(alive) == len(self._parts) and last[0].holds_for(weights):
                return [result for entry in alive for result in entry.results]
        entries = [memo.entry(weights[part]) for memo, part in self._parts]
        self._last = Stamp.joined([x.stamp for x in entries]), [*map(weakref.ref, entries)]
        return [result for entry in entries for result in entry.results]


# Graphs for other sizes, such as those of a prompt and of decoding, share their frozen weights.
_memos: "weakref.WeakValueDictionary[str, Memo]" = weakref.WeakValueDictionary()


class WithPrologue:
    """Gives `run` the results of the recipes, after its own inputs."""

    def __init__(self, run: Boxed, recipes: Sequence[Recipe]) -> None:
        self.run = run
        self.memos = [
            (_memos.setdefault(repr((r.layouts, r.instructions, r.results)), Memo(r)), r)
            for r in recipes
        ]
        mark_boxed(self)

    def __call__(self, args: list[Any]) -> Sequence[object]:
        for memo, recipe in self.memos:
            args += memo.results([args[position] for position in recipe.weights])
        return self.run(args)
