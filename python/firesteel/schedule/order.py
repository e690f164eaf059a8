"""Orders steps so that the plan holds less memory at its peak."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..ir.plan import Call, Let, Plan, Step, names_in, reads, writes
from .lifetimes import freed_sizes, held_bytes

# A step that follows its producer finds its operands in the cache, so less is not worth a change.
LEAST_GAIN = 1 << 18

# From the bytes that a step would add to what is held, its rank among the steps that may run.
_RANKS: tuple[Callable[[int], int], ...] = (lambda growth: growth > 0, lambda growth: growth)


def lower_the_peak(plan: Plan, donated: frozenset[int]) -> Plan:
    sizes = freed_sizes(plan, donated)
    # Collectives stand where other work runs meanwhile.
    if max(sizes.values(), default=0) < LEAST_GAIN or any(
        isinstance(step, Call) and step.kind == "collective" for step in plan.steps
    ):
        return plan
    read = [set(map(plan.storage, reads(step))) for step in plan.steps]
    written = [set(map(plan.storage, writes(step))) for step in plan.steps]
    touched = [a | b for a, b in zip(read, written)]
    needs = _predecessors(plan, read, written)

    def peak(order: Sequence[int]) -> int:
        return max(held_bytes(plan, [touched[at] for at in order], sizes), default=0)

    best = min((_greedy(plan, needs, touched, sizes, rank) for rank in _RANKS), key=peak)
    if peak(best) + LEAST_GAIN > peak(range(len(touched))):
        return plan
    return replace(plan, steps=tuple(plan.steps[at] for at in best))


def _predecessors(plan: Plan, read: list[set[str]], written: list[set[str]]) -> list[set[int]]:
    """List for each step those that must come before it."""
    lasting = {name for name, b in plan.buffers.items() if b.source in ("input", "constant")}
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = defaultdict(list)
    barrier, last_call = -1, -1
    found = []
    for at, step in enumerate(plan.steps):
        needs = {barrier, *(writer.get(storage, -1) for storage in read[at] | written[at])}
        needs.update(*(readers.pop(storage, ()) for storage in written[at]))
        if isinstance(step, Call):
            needs.add(last_call)
            last_call = at
        # An input is changed only once the checks ahead of that have passed.
        if _has_unseen_effects(step) or not lasting.isdisjoint(written[at]):
            needs.update(range(barrier, at))
            barrier = at
        for storage in read[at]:
            readers[storage].append(at)
        writer |= dict.fromkeys(written[at], at)
        found.append(needs - {-1})
    return found


def _has_unseen_effects(step: Step) -> bool:
    return isinstance(step, Let) or (isinstance(step, Call) and not step.pure)


def _greedy(
    plan: Plan,
    needs: list[set[int]],
    touched: list[set[str]],
    sizes: dict[str, int],
    rank: Callable[[int], int],
) -> list[int]:
    """Take the step of the lowest rank each time, and the earliest of those."""
    followers: dict[int, list[int]] = defaultdict(list)
    users: dict[str, set[int]] = defaultdict(set)
    for at, earlier in enumerate(needs):
        for other in earlier:
            followers[other].append(at)
        for storage in touched[at] & sizes.keys():
            users[storage].add(at)
    returned = set(map(plan.storage, names_in(plan.outputs)))
    live = set(map(plan.storage, plan.inputs))
    missing = Counter({at: len(earlier) for at, earlier in enumerate(needs)})

    def entry(at: int) -> tuple[int, int]:
        own = touched[at] & sizes.keys()
        freed = sum(sizes[x] for x in own - returned if len(users[x]) == 1)
        return rank(sum(sizes[x] for x in own - live) - freed), at

    ready = sorted(entry(at) for at, count in missing.items() if not count)
    order: dict[int, None] = {}
    while ready:
        if (at := heapq.heappop(ready)[1]) in order:
            continue
        order[at] = None
        live |= touched[at]
        missing.subtract(followers[at])
        changed = set(followers[at])
        for storage in touched[at] & sizes.keys():
            users[storage].discard(at)
            changed |= users[storage] if len(users[storage]) == 1 else set()
        for other in changed:
            if not missing[other]:
                heapq.heappush(ready, entry(other))
    return list(order)
