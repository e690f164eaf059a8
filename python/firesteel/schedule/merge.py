"""Makes one kernel of two, if their points can be paired so that each pair keeps to itself."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from .._core.index import Expr, variables
from ..ir.body import Body
from ..ir.kernel import ACCESSES, Access, Index, Instr, Kernel, mask_of, points_of
from ..ir.layout import layout_of
from ..ir.plan import Plan, writes
from .masking import selected
from .size import is_too_large

# Past this, a kernel has more streams than the hardware can prefetch.
_MOST_BUFFERS = 24

Pairing = dict[Expr, Index]


class _Conflict(Exception):
    pass


def merged(plan: Plan, first: Kernel, second: Kernel) -> Kernel | None:
    """Joins `first` and then `second` in one kernel. None where that is wrong or saves nothing."""
    instrs = first.body + second.body
    if (
        first.device != second.device
        or is_too_large(instrs)
        or len({i.attr.buffer for i in instrs if i.op in ACCESSES}) > _MOST_BUFFERS
        or any(instr.op == "scatter" for instr in instrs)  # Its rows run one point at a time.
        or _updates_despite_failure(plan, first, second)
    ):
        return None
    host, guest = (second, first) if second.inner and not first.inner else (first, second)
    for pairing in _pairings(host, guest):
        mappings = (None, pairing) if host is first else (pairing, None)
        try:
            body = _joined(plan, first, second, *mappings)
        except _Conflict:
            continue
        origins = tuple(dict.fromkeys(first.origins + second.origins))
        return replace(host, body=body, origins=origins)
    return None


def _updates_despite_failure(plan: Plan, first: Kernel, second: Kernel) -> bool:
    """Whether what a kernel computes, as it runs on past a failed check, could reach an input."""
    if not any(instr.op == "check" for instr in first.body):
        return False
    return any(plan.buffers[plan.storage(name)].source == "input" for name in writes(second))


def _pairings(host: Kernel, guest: Kernel) -> Iterator[Pairing]:
    """Yields one-to-one maps of the guest's points onto the host's points, or onto its rows."""
    levels = [
        loops
        for loops in ((host.loops,) if guest.inner else dict.fromkeys((host.loops, host.outer)))
        if points_of(loops) == guest.points
    ]
    if not levels:
        return
    if guest.inner:
        if len(guest.outer) == len(host.outer) and _extents(guest.loops) == _extents(host.loops):
            yield {old: new for old, new in zip(guest.loops, host.loops) if old != new}
        if any(instr.op == "scan" for instr in guest.body):
            return  # The order of its row matters.
    elif any(set(guest.outer) == set(loops) for loops in levels):
        yield {}

    tried = set()
    for theirs in guest.accesses():
        for ours in host.accesses():
            indices = theirs.attr.index, ours.attr.index
            if theirs.attr.buffer != ours.attr.buffer or indices in tried:
                continue
            tried.add(indices)
            for loops in levels:
                pairing = _by_address(indices[0], guest.loops, indices[1], loops)
                if pairing is not None and (not guest.inner or _keeps_rows(pairing, host, guest)):
                    yield pairing


def _extents(loops: tuple[Expr, ...]) -> list[Index]:
    return [loop.extent for loop in loops]


def _by_address(
    index: Index, loops: tuple[Expr, ...], host_index: Index, host_loops: tuple[Expr, ...]
) -> Pairing | None:
    """Pairs the points at which the two indices are equal, if they cover the same addresses."""
    theirs, ours = layout_of(index, loops), layout_of(host_index, host_loops)
    if theirs is None or ours is None or theirs.offset != ours.offset:
        return None
    if theirs.strides == ours.strides and _extents(theirs.loops) == _extents(ours.loops):
        return dict(zip(theirs.loops, ours.loops))
    return theirs.point_at(host_index) if theirs.dense and ours.dense else None


def _keeps_rows(pairing: Pairing, host: Kernel, guest: Kernel) -> bool:
    return all(
        variables(pairing[loop]) <= set(ours)
        for theirs, ours in ((guest.outer, host.outer), (guest.inner, host.inner))
        for loop in theirs
    )


def _joined(
    plan: Plan, first: Kernel, second: Kernel, early: Pairing | None, late: Pairing | None
) -> tuple[Instr, ...]:
    body = Body()
    body.splice(first.body, early)
    earlier: dict[str, list[Instr]] = defaultdict(list)
    for instr in body.instrs:
        if instr.op in ACCESSES:
            earlier[plan.storage(instr.attr.buffer)].append(instr)
    shared: list[Access] = []

    def emit(instr: Instr) -> int:
        before = earlier.get(plan.storage(instr.attr.buffer)) if instr.op in ACCESSES else None
        if not before:
            return body.add(instr)
        stores = [other for other in before if other.op == "store"]
        if any(other.attr == instr.attr for other in before):
            shared.append(instr.attr)
        if not stores and instr.op == "load":
            return body.add(instr)
        if any(other.attr != instr.attr for other in before):
            raise _Conflict
        if not stores:
            return body.add(instr)
        if instr.op == "store" or mask_of(stores[0]) is not None:
            raise _Conflict
        return selected(body, mask_of(instr), stores[0].args[0])

    body.splice(second.body, late, emit)
    # What both touch must be as large as the smaller of them, or joining them saves little.
    smaller = min(plan.hint(first.points), plan.hint(second.points))
    stored = {instr.attr for instr in body.instrs if instr.op == "store"}
    if not any(a in stored or _reach(plan, a.index) >= smaller for a in shared):
        raise _Conflict
    return tuple(body.instrs)


def _reach(plan: Plan, index: Index) -> int:
    return plan.hint(points_of(variables(index)))
