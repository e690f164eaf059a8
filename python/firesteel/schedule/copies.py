"""Lets a buffer be its own copy wherever nobody could tell.

A functional graph updates part of a tensor by copying all of it, and copies the result back if the
tensor is an input or a view of another. Without those copies, a KV cache is written in place.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .._core.index import variables
from ..ir.kernel import ACCESSES, Index, Kernel
from ..ir.layout import layout_of
from ..ir.plan import Plan, Step, names_in, product, reads, writes
from ..ir.rename import rename_buffers, rename_views
from .ownership import owned_buffers


class _Copy(NamedTuple):
    """A kernel that copies distinct elements, each from its own index plus `shift`."""

    source: str
    target: str
    shift: Index
    points: Index


def update_in_place(plan: Plan, donated: frozenset[int]) -> Plan:
    """Removes the copies that updates bring, and leaves the others to inlining.

    It comes before inlining, which would have an update read the old buffer and so keep it alive.
    """
    return _without_copies(plan, donated, only_updates=True)


def remove_copies(plan: Plan, donated: frozenset[int]) -> Plan:
    return _without_copies(plan, donated, only_updates=False)


def _without_copies(plan: Plan, donated: frozenset[int], only_updates: bool) -> Plan:
    copies = {at: copy for at, step in enumerate(plan.steps) if (copy := _as_copy(step))}
    fresh = [
        at
        for at, copy in copies.items()
        if (target := plan.buffers[copy.target]).source == "temporary"
        and copy.points == product(target.sizes)
    ]
    if not fresh:
        return plan
    uses = _Uses(plan, donated, copies)
    # Last to first, so that a chain of updates has become one buffer when its start is reached.
    for position in reversed(fresh):
        if position not in uses.removed and (not only_updates or uses.is_update(position)):
            uses.merge_if_safe(position)

    places = {name: uses.place_of(name) for name in uses.merged}
    names = {old: new for old, (new, _) in places.items()}
    shifts = {old: shift for old, (_, shift) in places.items() if shift != 0}
    steps = [
        rename_buffers(_shifted(step, shifts), names)
        for at, step in enumerate(plan.steps)
        if at not in uses.removed
    ]
    return replace(plan, steps=tuple(steps), outputs=rename_views(plan.outputs, names))


def _as_copy(step: Step) -> _Copy | None:
    if not isinstance(step, Kernel) or [instr.op for instr in step.body] != ["load", "store"]:
        return None
    source, target = (instr.attr for instr in step.body)
    shift = source.index - target.index
    if variables(shift) or layout_of(target.index, step.loops) is None:
        return None
    return _Copy(source.buffer, target.buffer, shift, step.points)


def _shifted(step: Step, shifts: Mapping[str, Index]) -> Step:
    if not shifts or not isinstance(step, Kernel):
        return step
    body = [
        instr._replace(attr=instr.attr._replace(index=instr.attr.index + shifts[instr.attr.buffer]))
        if instr.op in ACCESSES and instr.attr.buffer in shifts
        else instr
        for instr in step.body
    ]
    return replace(step, body=tuple(body))


def _after(positions: list[int], position: int) -> list[int]:
    return positions[bisect_right(positions, position) :]


class _Uses:
    """Where each storage is read and written, kept current as buffers merge."""

    def __init__(self, plan: Plan, donated: frozenset[int], copies: Mapping[int, _Copy]) -> None:
        self.plan, self.copies = plan, copies
        self.reads: dict[str, list[int]] = defaultdict(list)
        self.writes: dict[str, list[int]] = defaultdict(list)
        for position, step in enumerate(plan.steps):
            for name in reads(step):
                self.reads[plan.storage(name)].append(position)
            for name in writes(step):
                self.writes[plan.storage(name)].append(position)
        self.returned = {plan.storage(name) for name in names_in(plan.outputs)}
        self.owned = owned_buffers(plan, donated)
        self.aliased = {b.storage for name, b in plan.buffers.items() if b.storage != name}
        self.merged: dict[str, tuple[str, Index]] = {}
        self.removed: set[int] = set()

    def place_of(self, name: str) -> tuple[str, Index]:
        """Returns the buffer that holds it now, and where in that it starts."""
        start: Index = 0
        while name in self.merged:
            name, shift = self.merged[name]
            start += shift
        return name, start

    def is_update(self, position: int) -> bool:
        copy = self.copies[position]
        return (
            len(self.writes[copy.target]) > 1
            or len(self.writes[copy.source]) > 1
            or self._copy_back(position) is not None
        )

    def merge_if_safe(self, position: int) -> None:
        source, target, shift, points = self.copies[position]
        storage = self.plan.storage(source)
        if target in self.aliased or self.writes[target][0] != position:
            return
        source_reads = _after(self.reads[storage], position)
        source_writes = _after(self.writes[storage], position)
        target_writes = self.writes[target][1:]
        escapes = target in self.returned
        is_all = points == product(self.plan.buffers[source].sizes)
        ours = source in self.owned and storage not in self.returned and is_all

        if not escapes and (back := self._copy_back(position)) is not None:
            in_between = any(at < back for at in source_reads)
            is_stale = source_writes[1:] and self.reads[target][-1] >= source_writes[1]
            if in_between or is_stale or _after(target_writes, back):
                return
            if shift != 0 and not self._only_kernels_use(target):
                return
            self.removed.add(back)
        elif shift != 0:
            return
        elif target_writes:
            if not ours or source_reads or source_writes:
                return
        elif source_writes or ((escapes or target not in self.owned) and not ours):
            return

        self.removed.add(position)
        self.merged[target] = source, shift
        for uses in (self.reads, self.writes):
            uses[storage] = sorted(set(uses[storage] + uses[target]) - self.removed)
        if escapes:
            self.returned.add(storage)
        if target not in self.owned:
            self.owned.discard(source)

    def _copy_back(self, position: int) -> int | None:
        """Finds the next write to a copy's source, if it puts all of the target back."""
        copy = self.copies[position]
        later = _after(self.writes[self.plan.storage(copy.source)], position)
        if not later or (back := self.copies.get(later[0])) is None:
            return None
        (source, start), (target, end) = map(self.place_of, (back.source, back.target))
        undoes = (source, target, back.points) == (copy.target, copy.source, copy.points)
        return later[0] if undoes and end - start - back.shift == copy.shift else None

    def _only_kernels_use(self, name: str) -> bool:
        """Whether only kernels use a buffer. A call could tell where in a storage it lies."""
        positions = self.reads[name] + self.writes[name]
        return all(isinstance(self.plan.steps[at], Kernel) for at in positions)
