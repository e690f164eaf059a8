"""Lets a buffer be its own copy wherever nobody could tell.

A functional graph updates part of a tensor by copying all of it, and copies the result back if the
tensor is an input. Without those copies, a KV cache is written in place.
"""

from collections import defaultdict
from dataclasses import replace

from ..ir.kernel import Kernel
from ..ir.layout import layout_of
from ..ir.plan import Plan, Step, names_in, product, reads, writes
from ..ir.rename import rename_buffers, rename_views
from .ownership import owned_buffers


def remove_copies(plan: Plan, donated: frozenset[int]) -> Plan:
    found = {at: pair for at, step in enumerate(plan.steps) if (pair := _whole_copy(plan, step))}
    if not found:
        return plan
    uses = _Uses(plan, donated)
    # Last to first, so that a chain of updates has become one buffer when its start is reached.
    for position, (source, target) in reversed(found.items()):
        if plan.buffers[target].source == "temporary":
            back = [at for at in uses.writes[plan.storage(source)] if at > position][:1]
            returns = [at for at in back if at in found and found[at][1] == source]
            returns = [at for at in returns if uses.name_of(found[at][0]) == target]
            uses.merge_if_safe(position, source, target, returns[0] if returns else None)

    names = {name: uses.name_of(name) for name in uses.merged}
    steps = [rename_buffers(s, names) for at, s in enumerate(plan.steps) if at not in uses.removed]
    return replace(plan, steps=tuple(steps), outputs=rename_views(plan.outputs, names))


def _whole_copy(plan: Plan, step: Step) -> tuple[str, str] | None:
    """The source and target of a kernel that fills a buffer from the same indices of another."""
    if not isinstance(step, Kernel) or [instr.op for instr in step.body] != ["load", "store"]:
        return None
    source, target = (instr.attr for instr in step.body)
    layout = layout_of(target.index, step.loops)
    fills = layout and layout.dense and step.points == product(plan.buffers[target.buffer].sizes)
    return (source.buffer, target.buffer) if fills and source.index == target.index else None


class _Uses:
    """Where each storage is read and written, kept current as buffers merge."""

    def __init__(self, plan: Plan, donated: frozenset[int]) -> None:
        self.plan = plan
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
        self.merged: dict[str, str] = {}
        self.removed: set[int] = set()

    def name_of(self, name: str) -> str:
        while name in self.merged:
            name = self.merged[name]
        return name

    def merge_if_safe(self, copy: int, source: str, target: str, copy_back: int | None) -> None:
        storage = self.plan.storage(source)
        if target in self.aliased or self.writes[target][0] != copy:
            return
        source_reads = [at for at in self.reads[storage] if at > copy]
        source_writes = [at for at in self.writes[storage] if at > copy]
        target_writes = self.writes[target][1:]
        escapes = target in self.returned
        same_size = len({product(self.plan.buffers[n].sizes) for n in (source, target)}) == 1
        ours = source in self.owned and storage not in self.returned and same_size

        if copy_back is not None and not escapes:
            in_between = any(at < copy_back for at in source_reads)
            later = any(at > copy_back for at in source_writes + target_writes)
            if in_between or later or storage in self.returned:
                return
            self.removed.add(copy_back)
        elif target_writes:
            if not ours or source_reads or source_writes:
                return
        elif source_writes or ((escapes or target not in self.owned) and not ours):
            return

        self.removed.add(copy)
        self.merged[target] = source
        for uses in (self.reads, self.writes):
            uses[storage] = sorted(set(uses[storage] + uses[target]) - self.removed)
        if escapes:
            self.returned.add(storage)
        if target not in self.owned:
            self.owned.discard(source)
