"""Lets a kernel that sweeps rows also sum the columns of what it reads, as a norm's backward must.

Each row of the new kernel takes a group of the old rows, and stores the sums over those. The kernel
that summed the columns is left to add up the groups, and no longer touches the large tensors.
A group is a few rows written out one after the other or, where the target has totals, a loop.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .._core.index import Expr, stride, var, variables
from ..ir.body import Body, Emit, needed, pruned
from ..ir.kernel import ACCESSES, EFFECTS, Access, Index, Instr, Kernel, mask_of, points_of
from ..ir.layout import place_among, row_major
from ..ir.plan import Buffer, Call, Let, Plan, Step, reads, writes
from ..ir.rows import dependencies
from ..ir.target import Targets
from ..ir.value import lift
from .dead_code import remove_dead_code
from .masking import selected, under_mask
from .size import LARGEST_KERNEL, size_of

# Smaller tensors are still in the cache when they are read again.
FEWEST_POINTS = 5 << 20
# With more rows at once, their values no longer fit in the registers of either target.
_GROUP = 4
# For totals: the longest row that stays in registers, and the points in a row of every group that
# keep a GPU's memory busy.
_LONGEST_LOOPED_ROW, _POINTS_IN_FLIGHT = 8192, 3 << 17
_FEWEST_GROUPS, _LARGEST_GROUP = 256, 128
# How many steps apart the kernels may be.
_FURTHEST = 24


class _Part(NamedTuple):
    """The work that a kernel does at each point, in the loops of the kernel over rows."""

    body: tuple[Instr, ...]
    terms: tuple[int, ...] = ()  # What it sums down the columns.

    def accesses(self) -> list[Instr]:
        return [instr for instr in self.body if instr.op in ACCESSES]


class _Group(NamedTuple):
    rows: int
    is_loop: bool


def group_rows(plan: Plan, targets: Targets) -> Plan:
    steps, buffers = list(plan.steps), dict(plan.buffers)
    grouped = replace(plan, buffers=buffers)
    for rows in [x for x in steps if isinstance(x, Kernel) and _sweeps_long_rows(plan, x)]:
        group = _group_for(plan, rows, targets(rows.device).sums_across_rows)
        # A loop also spares launches.
        if plan.hint(rows.points) * (4 if group.is_loop else 1) < FEWEST_POINTS:
            continue
        at = next(at for at, step in enumerate(steps) if step is rows)
        kernels, parts = _gather(grouped, steps, at, group)
        if len(kernels) == 1:
            continue
        joined, partials = _grouped(rows, [*parts.values()], buffers, group)
        origins = dict.fromkeys(itertools.chain(*(kernel.origins for kernel in kernels.values())))
        count, earlier = points_of(joined.outer[: -1 if group.is_loop else None]), []
        for near in [near for near in kernels if near != at]:
            steps[near] = _over_groups(kernels[near], count, partials)
            earlier += [near] if near < at else []
        steps[at : at + 1] = [replace(joined, origins=tuple(origins)), *(steps[x] for x in earlier)]
        steps = [step for position, step in enumerate(steps) if position not in earlier]
    if len(buffers) == len(plan.buffers):
        return plan
    return remove_dead_code(replace(grouped, steps=tuple(steps)))


def _sweeps_long_rows(plan: Plan, kernel: Kernel) -> bool:
    if not kernel.outer or len(kernel.inner) != 1 or 4 * plan.hint(kernel.points) < FEWEST_POINTS:
        return False
    ops = {instr.op for instr in kernel.body}
    steps = [stride(i.attr.index, kernel.inner[0]) for i in kernel.accesses() if i.op == "store"]
    is_plain = "reduce" in ops and ops.isdisjoint(("scan", "scatter"))
    return is_plain and 1 in steps and plan.hint(kernel.outer[-1].extent) >= _GROUP


def _group_for(plan: Plan, kernel: Kernel, has_totals: bool) -> _Group:
    length, last = kernel.inner[0].extent, plan.hint(kernel.outer[-1].extent)
    if (
        not has_totals
        or not isinstance(length, int)
        or length > _LONGEST_LOOPED_ROW
        or last <= _GROUP
    ):
        return _Group(_GROUP, False)
    groups = max(_POINTS_IN_FLIGHT // length, _FEWEST_GROUPS)
    share = plan.hint(points_of(kernel.outer)) // groups
    rows = max(min(share, _LARGEST_GROUP, last // 2), _GROUP)
    # Equal groups need no masks.
    return _Group(next((n for n in range(rows, rows * 3 // 4, -1) if last % n == 0), rows), True)


def _gather(
    plan: Plan, steps: Sequence[Step], at: int, group: _Group
) -> tuple[dict[int, Kernel], dict[int, _Part]]:
    """Find the kernels that are to join the one at `at`. Gives them and that one, in order."""
    rows = steps[at]
    assert isinstance(rows, Kernel)
    kernels, parts = {at: rows}, {at: _Part(rows.body)}
    for near in range(max(at - _FURTHEST, 0), min(at + _FURTHEST + 1, len(steps))):
        other = steps[near]
        if not isinstance(other, Kernel) or not (part := _column_part(other, rows)):
            continue
        tried = dict(sorted({**parts, near: part}.items()))
        if (
            (1 if group.is_loop else group.rows)
            * sum(size_of(each.body) for each in tried.values())
            <= LARGEST_KERNEL
            and _pays(part, parts[at], rows, group)
            and _may_join(plan, [*tried.values()])
            and _may_move(plan, other, part, steps[min(at, near) + 1 : max(at, near)])
            and (near > at or _may_finish_after(plan, other, part, rows))
        ):
            kernels[near], parts = other, tried
    return dict(sorted(kernels.items())), parts


def _column_part(kernel: Kernel, rows: Kernel) -> _Part | None:
    """Give the work at each point of a kernel that sums these rows' columns, in one sweep."""
    loops, body = (*kernel.inner, *kernel.outer), kernel.body
    fits = [loop.extent for loop in loops] == [loop.extent for loop in rows.loops]
    if not fits or len(kernel.outer) != 1 or kernel.device != rows.device:
        return None
    sums = [instr for instr in body if instr.op == "reduce"]
    if not sums or any(i.attr != "add" or not i.dtype.is_floating_point for i in sums):
        return None
    terms = [instr.args[0] for instr in sums]
    live = needed(body, [*terms, *_effects_at_each_point(kernel)])
    if any(body[at].op in ("reduce", "scan", "scatter") for at in live):
        return None
    moved = (part := Body()).splice(body, dict(zip(loops, rows.loops)), only=live)
    stores = [instr.attr.index for instr in part.instrs if instr.op == "store"]
    if not all(set(rows.loops) <= variables(index) for index in stores):
        return None
    return _Part(tuple(part.instrs), tuple(moved[term] for term in terms))


def _effects_at_each_point(kernel: Kernel) -> list[int]:
    return [
        at
        for at, loops in enumerate(dependencies(kernel))
        if kernel.body[at].op in EFFECTS and not loops.isdisjoint(kernel.inner)
    ]


def _pays(part: _Part, own: _Part, rows: Kernel, group: _Group) -> bool:
    """Tell whether more is read again than storing and loading the sums of groups would move."""
    touched = {instr.attr for instr in own.accesses()}
    again = sum(
        instr.dtype.itemsize
        for instr in part.accesses()
        if instr.attr in touched and set(rows.loops) <= variables(instr.attr.index)
    )
    return again * group.rows > 2 * sum(part.body[at].dtype.itemsize for at in part.terms)


def _may_join(plan: Plan, parts: Sequence[_Part]) -> bool:
    """Tell whether all that is stored is stored once, and loaded only afterwards, at that place."""
    stored: dict[str, list[Instr]] = {}
    loaded: set[str] = set()
    for part in parts:
        accesses = [(plan.storage(instr.attr.buffer), instr) for instr in part.accesses()]
        for storage, load in [pair for pair in accesses if pair[1].op == "load"]:
            loaded.add(storage)
            stores = stored.get(storage, ())
            if stores and not any(x.attr == load.attr and mask_of(x) is None for x in stores):
                return False
        stores = [instr for _, instr in accesses if instr.op == "store"]
        changed = {plan.storage(instr.attr.buffer) for instr in stores}
        if not changed.isdisjoint({*loaded, *stored}):
            return False
        stored |= {x: [i for i in stores if plan.storage(i.attr.buffer) == x] for x in changed}
    return True


def _may_move(plan: Plan, kernel: Kernel, part: _Part, passed: Sequence[Step]) -> bool:
    """Tell whether a kernel may run on either side of these steps."""
    if any(isinstance(x, Let) or (isinstance(x, Call) and not x.pure) for x in passed):
        return False
    changed = _storages(plan, *map(writes, passed))
    touched = changed | _storages(plan, *map(reads, passed))
    is_safe = all(instr.op != "check" for instr in part.body) or not passed
    return (
        is_safe
        and changed.isdisjoint(_storages(plan, reads(kernel)))
        and touched.isdisjoint(_storages(plan, writes(kernel)))
    )


def _may_finish_after(plan: Plan, kernel: Kernel, part: _Part, rows: Kernel) -> bool:
    """Tell whether what a kernel does with its sums may wait until `rows` has run."""
    early = {instr.attr.buffer for instr in part.accesses() if instr.op == "store"}
    results = _storages(plan, writes(kernel) - early)
    changed = _storages(plan, writes(rows))
    return changed.isdisjoint(_storages(plan, reads(kernel))) and results.isdisjoint(
        changed | _storages(plan, reads(rows))
    )


def _storages(plan: Plan, *names: set[str]) -> set[str]:
    return set(map(plan.storage, itertools.chain(*names)))


def _grouped(
    rows: Kernel, parts: Sequence[_Part], buffers: dict[str, Buffer], shape: _Group
) -> tuple[Kernel, Iterator[str]]:
    """Write the kernel over groups of rows. Also gives the buffer of each term's sums."""
    *others, last = rows.outer
    count = (last.extent + shape.rows - 1) // shape.rows
    group: Index = 0 if count == 1 else var("group", count)
    body = Body()
    terms: list[list[int]] = []
    members = (var("member", shape.rows),) if shape.is_loop else ()
    offsets: Sequence[Index] = members or range(shape.rows)
    for offset in offsets:
        row = group * shape.rows + offset
        is_there = offset == 0 or count * shape.rows == last.extent
        mask = None if is_there else (lift(body, row, torch.int64) < last.extent).position
        terms.append(_add_row(body, parts, {last: row}, mask))

    outer = (*others, *([group] if isinstance(group, Expr) else []))
    sizes = tuple([loop.extent for loop in (*outer, *rows.inner)])
    partials = []
    for sums in zip(*terms):
        dtype, name = body.instrs[sums[0]].dtype, f"partial{len(buffers)}"
        while len(sums) > 1:
            sums = tuple([body.add(Instr("add", dtype, x)) for x in zip(sums[::2], sums[1::2])])
        buffers[name] = Buffer(name, dtype, rows.device, sizes, row_major(sizes), "temporary", name)
        place = Access(name, place_among((*outer, *rows.inner)), "add" if members else None)
        body.add(Instr("store", dtype, sums, place))
        partials.append(name)
    return replace(rows, outer=(*outer, *members), body=pruned(body.instrs)), iter(partials)


def _add_row(
    body: Body, parts: Sequence[_Part], row: dict[Expr, Index], mask: int | None
) -> list[int]:
    """Add the work of one row of a group, and give its terms."""
    add: Emit = body.add if mask is None else under_mask(body, mask)
    stored: dict[Access, int] = {}

    def emit(instr: Instr) -> int:
        if instr.op == "store":
            stored[instr.attr] = instr.args[0]
        elif instr.op == "load" and instr.attr in stored:
            return selected(body, mask_of(instr), stored[instr.attr])
        return add(instr)

    found = []
    for part in parts:
        moved = body.splice(part.body, row, emit)
        found += [selected(body, mask, moved[term]) for term in part.terms]
    return found


def _over_groups(columns: Kernel, count: Index, partials: Iterator[str]) -> Kernel:
    """Write what is left of a kernel that summed columns."""
    inner = () if count == 1 else (var("group", count),)
    body, done = Body(), _effects_at_each_point(columns)

    def emit(instr: Instr) -> int:
        if instr.op != "reduce":
            return body.add(instr)
        access = Access(next(partials), place_among((*inner, *columns.outer)))
        part = body.add(Instr("load", instr.dtype, (), access))
        return body.add(instr._replace(args=(part,))) if inner else part

    body.splice(
        columns.body, emit=emit, only=[x for x in range(len(columns.body)) if x not in done]
    )
    return replace(columns, inner=inner, body=pruned(body.instrs))
