"""Brings kernels that touch the same memory together, where the steps between them allow."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from ..ir.kernel import Kernel
from ..ir.plan import Call, Let, Plan, Step, reads, writes
from .merge import merged

# A kernel joins one neighbour in each round, so this bounds how many producers it can gather.
_ROUNDS = 6
# Two kernels that only read the same buffer join within this many steps. From further away, one's
# result would hold memory for long.
_SIBLING_DISTANCE = 16
_SIBLINGS_TRIED = 4


class _Slot(NamedTuple):
    step: Step
    reads: set[str]  # Storages.
    writes: set[str]


def fuse(plan: Plan) -> Plan:
    slots = [_slot(plan, step) for step in plan.steps]
    refused: dict[tuple[int, int], object] = {}
    for _ in range(_ROUNDS):
        count = len(slots)
        slots = _Round(plan, refused).run(slots)
        if len(slots) == count:
            break
    return replace(plan, steps=tuple(slot.step for slot in slots))


def _slot(plan: Plan, step: Step) -> _Slot:
    return _Slot(step, set(map(plan.storage, reads(step))), set(map(plan.storage, writes(step))))


class _Round:
    """One sweep, which offers each kernel to those before it."""

    def __init__(self, plan: Plan, refused: dict[tuple[int, int], object]) -> None:
        self.plan = plan
        self.refused = refused  # By identity; the values keep the kernels, and so their ids, alive.
        self.slots: list[_Slot | None] = []
        self.last_write: dict[str, int] = defaultdict(lambda: -1)
        self.last_use: dict[str, int] = defaultdict(lambda: -1)
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.last_barrier = -1

    def run(self, slots: list[_Slot]) -> list[_Slot]:
        for slot in slots:
            position, step = len(self.slots), slot.step
            self.slots.append(None)
            if isinstance(step, Kernel):
                position, slot = self._join(slot, step, position) or (position, slot)
            elif isinstance(step, Let) or (isinstance(step, Call) and not step.pure):
                # A check on sizes may be what keeps a later kernel within its buffers.
                self.last_barrier = position
            self._place(position, slot)
        return [slot for slot in self.slots if slot is not None]

    def _join(self, slot: _Slot, kernel: Kernel, position: int) -> tuple[int, _Slot] | None:
        for candidate in self._candidates(slot, position):
            other = self.slots[candidate]
            if other is None or not isinstance(other.step, Kernel):
                continue
            if self.last_barrier < candidate and self._is_free_since(slot, candidate):
                target = candidate
            elif self._is_free_since(other, candidate):
                target = position
            else:
                continue
            if (pair := (id(other.step), id(kernel))) in self.refused:
                continue
            if joined := merged(self.plan, other.step, kernel):
                self.slots[candidate] = None
                return target, _Slot(joined, other.reads | slot.reads, other.writes | slot.writes)
            self.refused[pair] = other.step, kernel
        return None

    def _candidates(self, slot: _Slot, position: int) -> list[int]:
        """Producers, then siblings; the nearest of each first."""
        producers = {self.last_write[s] for s in slot.reads} | {
            self.last_use[s] for s in slot.writes
        }
        siblings = {
            reader
            for storage in slot.reads & self.plan.buffers.keys()
            for reader in self.readers[storage][-_SIBLINGS_TRIED:]
            if position - reader <= _SIBLING_DISTANCE
        }
        return sorted(producers - {-1}, reverse=True) + sorted(siblings - producers, reverse=True)

    def _is_free_since(self, slot: _Slot, position: int) -> bool:
        """Whether it could run anywhere between that position and now."""
        return all(self.last_write[storage] <= position for storage in slot.reads) and all(
            self.last_use[storage] <= position for storage in slot.writes
        )

    def _place(self, position: int, slot: _Slot) -> None:
        self.slots[position] = slot
        for storage in slot.reads:
            if self.readers[storage][-1:] != [position]:
                self.readers[storage].append(position)
        for storage in slot.reads | slot.writes:
            self.last_use[storage] = max(self.last_use[storage], position)
        for storage in slot.writes:
            self.last_write[storage] = max(self.last_write[storage], position)
