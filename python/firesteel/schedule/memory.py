"""Allocates each buffer just before its first use, and frees or reuses it after its last."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from ..ir.kernel import Kernel
from ..ir.layout import is_dense
from ..ir.plan import Allocate, Buffer, Plan, Release, Step, names_in, product, reads, writes
from ..ir.rename import rename_buffers
from .lifetimes import freed_sizes, held_bytes
from .ownership import owned_buffers

# How many steps a dead buffer may wait for a new one of its size. Waiting holds memory,
# so only a small buffer may raise the peak by that.
_LONGEST_WAIT = 12
_NEGLIGIBLE = 1 << 18


def plan_memory(plan: Plan, donated: frozenset[int]) -> Plan:
    touched = [reads(step) | writes(step) for step in plan.steps]
    returned = names_in(plan.outputs)
    last_use = dict.fromkeys(plan.inputs, -1)
    for position, names in enumerate(touched):
        last_use.update(dict.fromkeys(names, position))
    recyclable = {
        n for n in owned_buffers(plan, donated) - returned if _size_class(plan.buffers[n])
    }
    # Sizes stay, since allocations and layout checks use them too.
    dying: dict[int, list[str]] = defaultdict(list)
    for name, position in sorted(last_use.items()):
        if name in plan.buffers and name not in returned and name not in plan.constants:
            dying[position].append(name)

    sizes = freed_sizes(plan, donated)
    held = held_bytes(plan, [set(map(plan.storage, names)) for names in touched], sizes)
    peak = max(held, default=0)
    steps = list(plan.steps)
    allocations: dict[int, list[Allocate]] = defaultdict(list)
    allocated: set[str] = set()
    reused: set[str] = set()
    waiting: dict[Hashable, list[str]] = defaultdict(list)
    for position, names in enumerate([*touched, returned]):
        for name in sorted(names - allocated):
            buffer = plan.buffers.get(name)
            if buffer is None or buffer.source != "temporary":
                continue
            allocated.add(name)
            old = None
            if position < len(steps) and isinstance(kernel := steps[position], Kernel):
                spare = [n for n in dying[position] if n in recyclable and n not in reused]
                if old := _overwritable(plan, kernel, buffer, spare):
                    steps[position] = rename_buffers(kernel, {old: name})
            queue = waiting[_size_class(buffer)]
            if not old and queue and position - last_use[queue[-1]] <= _LONGEST_WAIT:
                idle, size = range(last_use[queue[-1]] + 1, position), sizes.get(name, 0)
                if size < _NEGLIGIBLE or all(held[at] + size <= peak for at in idle):
                    old = queue.pop()
                    held[idle.start : idle.stop] = [held[at] + size for at in idle]
            if old:
                reused.add(old)
            allocations[position].append(Allocate(name, old))
        for name in dying[position]:
            if name in recyclable and name not in reused:
                waiting[_size_class(plan.buffers[name])].append(name)

    ordered: list[Step] = []
    for position in range(-1, len(steps) + 1):
        ordered += allocations[position]
        if 0 <= position < len(steps):
            ordered.append(steps[position])
        if released := tuple(name for name in dying[position] if name not in reused):
            ordered.append(Release(released))
    return replace(plan, steps=tuple(ordered))


def _size_class(buffer: Buffer) -> Hashable:
    """Give what is equal for buffers that can take each other's place; None for one with gaps."""
    if not buffer.sizes or not is_dense(buffer.sizes, buffer.strides):
        return None
    return buffer.dtype, buffer.device, product(buffer.sizes)


def _overwritable(plan: Plan, kernel: Kernel, new: Buffer, spare: list[str]) -> str | None:
    """Find a buffer that the kernel loads only where it stores `new`, so one can be the other."""
    accesses = defaultdict(set)
    for instr in kernel.accesses():
        accesses[instr.attr.buffer].add((instr.op, instr.attr.index))
    if len(accesses[new.name]) != 1:
        return None
    ((op, index),) = accesses[new.name]
    for name in spare:
        fits = op == "store" and _size_class(plan.buffers[name]) == _size_class(new)
        if fits and accesses[name] == {("load", index)}:
            return name
    return None
