"""How much memory a plan holds at each step, if every buffer is freed after its last use."""

import itertools
from collections.abc import Sequence

from .._core.index import symbols
from ..ir.plan import Plan, names_in, product


def freed_sizes(plan: Plan, donated: frozenset[int]) -> dict[str, int]:
    """Give the typical bytes of each storage that the plan allocates or may free."""
    given = {plan.inputs[position] for position in donated}
    sizes = {}
    for name, buffer in plan.buffers.items():
        if buffer.storage == name and (buffer.source in ("temporary", "result") or name in given):
            count = product(buffer.sizes)
            is_known = isinstance(count, int) or all(s.name in plan.hints for s in symbols(count))
            sizes[name] = plan.hint(count) * buffer.dtype.itemsize if is_known else 0
    return sizes


def held_bytes(plan: Plan, touched: Sequence[set[str]], sizes: dict[str, int]) -> list[int]:
    """Give the bytes held during each step, from the storages that each touches."""
    first = dict.fromkeys(map(plan.storage, plan.inputs), 0)
    last = {}
    for position, storages in enumerate(touched):
        for storage in storages:
            first.setdefault(storage, position)
            last[storage] = position
    last |= dict.fromkeys(map(plan.storage, names_in(plan.outputs)), len(touched) - 1)
    changes = [0] * (len(touched) + 1)
    for storage in sizes.keys() & first.keys() & last.keys():
        changes[first[storage]] += sizes[storage]
        changes[last[storage] + 1] -= sizes[storage]
    return list(itertools.accumulate(changes[:-1]))
