"""Values that one sweep of a row computes and later sweeps read back, such as softmax's exp."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..._core.index import stride
from ...ir.kernel import EFFECTS, Access, Kernel, operands
from ...ir.rows import Sweep
from .strategy import Strategy, cost_of

_WORTH_KEEPING = 5  # The cost of computing a value again, from which a store and a load win.
_LONGEST_ARRAY = 1 << 16  # Longer ones leave the cache, and computing again is as quick.
_MOST_KEPT = 4


class HeldValue(NamedTuple):
    sweep: int  # The one that computes it.
    output: Access | None  # Where in an output it waits; None for an array of its own.
    is_stored: bool = False  # The kernel's own store puts it there.


def kept_values(strategy: Strategy, sweeps: Sequence[Sweep]) -> dict[int, HeldValue]:
    """Chooses what waits for later sweeps of a row. A column's are few, or too long to keep."""
    kernel, body = strategy.kernel, strategy.kernel.body
    kept: dict[int, HeldValue] = {}
    if strategy.vector not in kernel.inner:
        return kept
    uses = Counter(instr.attr.buffer for instr in kernel.accesses())
    spare = {
        at: number
        for number, sweep in enumerate(sweeps)
        for at in sweep.inside
        if body[at].op == "store"
        and len(operands(body[at])) == 1
        and uses[body[at].attr.buffer] == 1
        and stride(body[at].attr.index, kernel.inner[-1]) == 1
    }
    length = math.prod(strategy.extents[var] for var in kernel.inner)
    first: dict[int, int] = {}
    for number, sweep in enumerate(sweeps):
        fresh = [at for at in sweep.inside if at not in first]
        wanted = {operand for at in fresh for operand in operands(body[at]) if operand in first}
        for at in sorted(wanted - kept.keys()):
            instr = body[at]
            cost = _cost_again(kernel, at, first, kept)
            if len(kept) == _MOST_KEPT or instr.op in ("bind", "reduce") or cost < 2:
                continue
            same = [s for s in spare if body[s].args[0] == at and spare[s] < number]
            # A store of the last sweep comes after every read of what waited in its place.
            last = [s for s in spare if spare[s] == len(sweeps) - 1]
            last = [s for s in last if body[s].dtype.itemsize == instr.dtype.itemsize]
            if same:
                kept[at] = HeldValue(spare[same[0]], body[same[0]].attr, is_stored=True)
            elif cost < _WORTH_KEEPING:
                continue
            elif last:
                kept[at] = HeldValue(first[at], body[last[0]].attr)
                del spare[last[0]]
            elif length <= _LONGEST_ARRAY:
                kept[at] = HeldValue(first[at], None)
        first |= {at: number for at in fresh if body[at].op not in EFFECTS | {"reduce"}}
    return kept


def _cost_again(
    kernel: Kernel, root: int, varying: dict[int, int], kept: dict[int, HeldValue]
) -> int:
    """Counts what it costs to compute a value again, only as far as that matters."""
    seen, pending, cost = {root}, [root], 0
    while pending and cost < _WORTH_KEEPING:
        at = pending.pop()
        cost += 1 if at in kept else cost_of(kernel.body[at])
        if at not in kept:
            more = [o for o in operands(kernel.body[at]) if o in varying and o not in seen]
            seen.update(more)
            pending += more
    return cost
