"""Starts each collective early and waits for it late, so that other work runs meanwhile.

No collective moves past another. Their order is the graph's, whatever a rank's sizes are.
"""

from dataclasses import replace
from typing import NamedTuple

from ..ir.kernel import Kernel
from ..ir.plan import Call, Contraction, Plan, Step, reads, writes

# How many steps a start may move up. Its result takes memory from then on.
_FURTHEST_MOVE = 48


class _Slot(NamedTuple):
    step: Step
    kind: str  # A call's kind, if it is impure. "free" for what only its data ties down.
    reads: set[str]  # Storages.
    writes: set[str]

    def conflicts(self, read: set[str], written: set[str]) -> bool:
        return bool(self.writes & read or self.writes & written or self.reads & written)


def overlap_collectives(plan: Plan) -> Plan:
    starts = [step for step in plan.steps if isinstance(step, Call) and step.kind == "collective"]
    if not starts:
        return plan
    started = {plan.storage(name) for start in starts for name in writes(start)}
    slots = [_slot(plan, step, started) for step in plan.steps]
    slots = _wait_late(_start_early(_wait_late(slots)))
    return replace(plan, steps=tuple(slot.step for slot in slots))


def _slot(plan: Plan, step: Step, started: set[str]) -> _Slot:
    read, written = (set(map(plan.storage, names)) for names in (reads(step), writes(step)))
    kind: str
    if not isinstance(step, Call):
        kind = "free" if isinstance(step, Kernel | Contraction) else "glue"
    elif step.kind == "wait" and not written <= started:
        kind = "fallback"  # What the collective holds is unknown.
    else:
        kind = "free" if step.pure and step.kind != "glue" else step.kind
    return _Slot(step, kind, read, written)


def _wait_late(slots: list[_Slot]) -> list[_Slot]:
    ordered: list[_Slot] = []
    pending: dict[int, _Slot] = {}
    # The positions of the waits that write each storage, and of those that read it.
    filling: dict[str, list[int]] = {}
    holding: dict[str, list[int]] = {}
    for position, slot in enumerate(slots):
        if slot.kind == "wait":
            pending[position] = slot
            for waits, storages in ((filling, slot.writes), (holding, slot.reads)):
                for storage in storages:
                    waits.setdefault(storage, []).append(position)
            continue
        due = [at for storage in slot.reads for at in filling.pop(storage, ())]
        due += [at for storage in slot.writes for at in holding.pop(storage, ())]
        if slot.kind == "fallback":  # It may have effects that it does not declare.
            due = list(pending)
        ordered += [pending.pop(at) for at in sorted(set(due)) if at in pending]
        ordered.append(slot)
    return [*ordered, *pending.values()]


def _start_early(slots: list[_Slot]) -> list[_Slot]:
    """Moves each start up, with the steps that feed it, ahead of those that it does not need."""
    ordered: list[_Slot] = []
    for slot in slots:
        needed, passed = [slot], []
        read, written = set(slot.reads), set(slot.writes)
        for _ in range(min(_FURTHEST_MOVE, len(ordered)) if slot.kind == "collective" else 0):
            earlier = ordered[-1]
            if earlier.kind in ("free", "wait") and not earlier.conflicts(read, written):
                passed.append(ordered.pop())
            elif earlier.kind == "free":
                needed.append(ordered.pop())
                read |= earlier.reads
                written |= earlier.writes
            else:
                break
        ordered += [*reversed(needed), *reversed(passed)]
    return ordered
