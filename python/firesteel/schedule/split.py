"""Cuts long rows into chunks where there are too few rows to keep the device busy.

Each sweep over the row becomes a kernel over the chunks, and one that combines their results.
The cut depends on the sizes alone, so a result is the same with any number of threads.
"""

import math
from dataclasses import replace
from functools import partial

import torch

from .._core.index import Expr, proves_le, substitute, var
from ..ir.body import Body, needed, pruned
from ..ir.kernel import ACCESSES, EFFECTS, Access, Index, Instr, Kernel, points_of
from ..ir.layout import place_among, row_major
from ..ir.math import exp, maximum, where
from ..ir.moments import (
    SHIFTED_EXP_SUM,
    SQUARED_DEVIATIONS,
    find_variances,
    row_sum,
    summary,
    with_one_sweep,
    with_online_softmax,
)
from ..ir.ops import IDENTITIES
from ..ir.plan import Buffer, Plan, Step
from ..ir.rows import Sweep, split_rows
from ..ir.target import Appetite, Targets
from ..ir.value import Value, lift
from .dead_code import remove_dead_code
from .loops import arranged, step_sizes
from .masking import masking_rows, selected
from .split_scans import NewBuffer, can_split_scans, split_scans

_SHORTEST_CHUNK = _FEWEST_COLUMNS = 32
# Past this much work, a kernel takes so long that sharing it out better is worth a launch.
_TASKS_AT_FULL_SPEED = 16
# How many numbers a chunk leaves for such a reduction.
_PARTS = {SQUARED_DEVIATIONS: 3, SHIFTED_EXP_SUM: 2}


def split_long_rows(plan: Plan, targets: Targets) -> Plan:
    buffers = dict(plan.buffers)
    plan = replace(plan, buffers=buffers)
    steps: list[Step] = []
    for step in plan.steps:
        steps += _in_chunks(plan, step, targets, buffers) if isinstance(step, Kernel) else [step]
    if len(steps) == len(plan.steps):
        return replace(plan, steps=tuple(steps))
    return remove_dead_code(replace(plan, steps=tuple(steps)))


def _in_chunks(
    plan: Plan, kernel: Kernel, targets: Targets, buffers: dict[str, Buffer]
) -> list[Kernel]:
    appetite = targets(kernel.device).appetite
    if (chunks := _chunk_count(plan, kernel, appetite)) == 1:
        return [kernel]
    new_buffer = partial(_new_buffer, buffers, kernel.device)
    if _scans(kernel):
        parts = split_scans(kernel, chunks, new_buffer)
    else:
        is_plain = len(kernel.inner) == 1 and not _runs_across_rows(plan, kernel)
        piece = appetite.smallest_task if appetite.merges_chunks and is_plain else 0
        parts = _Splitter(_with_fewer_sweeps(kernel, appetite), chunks, new_buffer).kernels(piece)
    return [arranged(plan, part) for part in parts]


def _chunk_count(plan: Plan, kernel: Kernel, appetite: Appetite) -> int:
    if not kernel.inner or any(instr.op == "scatter" for instr in kernel.body):
        return 1
    if _scans(kernel) and not (appetite.splits_scans and can_split_scans(kernel)):
        return 1
    points = plan.hint(kernel.points)
    tasks = plan.hint(points_of(kernel.outer))
    if points < 4 * appetite.smallest_task or not tasks:
        return 1
    row = points // tasks
    if _runs_across_rows(plan, kernel):
        # Each further sweep would add two kernels to compile.
        is_plain = len(split_rows(kernel).sweeps) == 1
        columns = appetite.columns if is_plain else min(appetite.columns, _FEWEST_COLUMNS)
        tasks = -(-tasks // min(plan.hint(kernel.outer[-1].extent), columns))
    if points <= appetite.launch * min(tasks, _TASKS_AT_FULL_SPEED):
        return 1
    extent = kernel.inner[0].extent
    most = min(points // appetite.smallest_task // tasks, row // _SHORTEST_CHUNK, plan.hint(extent))
    wanted = min(appetite.tasks // tasks, most)
    if wanted < 4:
        return 1
    if isinstance(extent, int):
        # Equal chunks need no masks.
        nearby = sorted(range(wanted // 2, 2 * wanted), key=lambda count: abs(count - wanted))
        return next((count for count in nearby if extent % count == 0), wanted)
    return wanted


def _runs_across_rows(plan: Plan, kernel: Kernel) -> bool:
    steps = step_sizes(plan, kernel)
    return bool(kernel.outer) and steps[kernel.outer[-1]] < steps[kernel.inner[-1]]


def _scans(kernel: Kernel) -> bool:
    return any(instr.op == "scan" for instr in kernel.body)


def _new_buffer(
    buffers: dict[str, Buffer], device: torch.device, dtype: torch.dtype, loops: tuple[Expr, ...]
) -> Access:
    name, sizes = f"partial{len(buffers)}", tuple([loop.extent for loop in loops])
    buffers[name] = Buffer(name, dtype, device, sizes, row_major(sizes), "temporary", name)
    return Access(name, place_among(loops))


def _with_fewer_sweeps(kernel: Kernel, appetite: Appetite) -> Kernel:
    """Take a softmax's sum in one sweep, and a variance if the row's first element stays."""
    body = kernel.body
    has_points = proves_le(1, points_of(kernel.inner))
    if not (has_points and appetite.merges_chunks):
        return kernel
    stored = {instr.attr.buffer for instr in body if instr.op == "store"}

    def suits(x: int, *mask: int) -> bool:
        loads = [body[at] for at in needed(body, [x]) if body[at].op == "load"]
        return not mask and stored.isdisjoint(load.attr.buffer for load in loads)

    variances = {at: x for at, x in find_variances(kernel).items() if suits(*x)}
    return with_online_softmax(with_one_sweep(kernel, variances))


class _Splitter:
    def __init__(self, kernel: Kernel, chunks: int, new_buffer: NewBuffer) -> None:
        self.kernel = kernel
        self.new_buffer = new_buffer
        self.chunk = var("chunk", chunks)
        self.results: dict[int, Access] = {}  # Where each value that is known for a row is kept.

    def kernels(self, piece: int) -> list[Kernel]:
        """A last sweep that only stores may take pieces of that length, and combine for itself."""
        body, rows = self.kernel.body, split_rows(self.kernel)
        kernels = []
        pending = [at for at in rows.after if body[at].op in EFFECTS]
        for number, sweep in enumerate(rows.sweeps, 1):
            reduces = [at for at in sweep.inside if body[at].op == "reduce"]
            partials = {at: self._partials(at) for at in reduces}
            effects = [at for at in sweep.inside if body[at].op in EFFECTS]
            kernels.append(self._over_chunks(partials, effects))
            later = [at for each in rows.sweeps[number:] for at in each.inside]
            is_last = number + 1 == len(rows.sweeps) and not pending and reduces
            if (
                is_last
                and proves_le(self.chunk.extent, piece)
                and all(body[x].op != "reduce" for x in later)
            ):
                stores = [at for at in later if body[at].op in EFFECTS]
                return [
                    *filter(lambda x: x.body, kernels),
                    self._finishing(partials, stores, piece),
                ]
            due, pending = (pending, []) if self._may_precede(pending, later) else ([], pending)
            handed_on = self._invariants(rows.sweeps[number]) if later and reduces else []
            kernels.append(self._combining(partials, due, handed_on))
        return [kernel for kernel in kernels if kernel.body]

    def _may_precede(self, effects: list[int], later: list[int]) -> bool:
        """Tell whether what happens once for a row may happen before these instructions."""
        body = self.kernel.body
        written = {body[at].attr.buffer for at in effects if body[at].op == "store"}
        touched = {body[at].attr.buffer for at in needed(body, later) if body[at].op in ACCESSES}
        return written.isdisjoint(touched) and not any(
            body[at].op in ("reduce", "check") for at in later
        )

    def _invariants(self, sweep: Sweep) -> list[int]:
        """Find the floats that a sweep would compute from the reductions again for each chunk."""
        body = self.kernel.body
        used = {operand for at in sweep.inside for operand in body[at].args}
        return [
            at
            for at in sweep.before
            if at in used
            and body[at].dtype.is_floating_point
            and any(body[source].op == "reduce" for source in needed(body, [at]))
        ]

    def _partials(self, reduce: int) -> list[Access]:
        """Make room for each chunk's result; for a variance, for each part of its `summary`."""
        count = _PARTS.get(self.kernel.body[reduce].attr, 1)
        return [self._buffer(reduce, (self.chunk, *self.kernel.outer)) for _ in range(count)]

    def _over_chunks(self, partials: dict[int, list[Access]], effects: list[int]) -> Kernel:
        cut, *rest = self.kernel.inner
        length = (cut.extent + self.chunk.extent - 1) // self.chunk.extent
        within: Index = 0 if length == 1 else var("within", length)
        position = self.chunk * length + within
        inner = (within, *rest) if isinstance(within, Expr) else tuple(rest)

        body = Body()
        spreads = {
            at: instr.args[0] for at in partials if (instr := self.kernel.body[at]).attr in _PARTS
        }
        source, live = self._reading_results([spreads.get(at, at) for at in (*partials, *effects)])
        emit, inside = masking_rows(body, position, cut.extent, length * self.chunk.extent)
        moved = body.splice(source, {cut: position}, emit, live)
        for at, accesses in partials.items():
            if (x := spreads.get(at)) is None:
                parts = [moved[at]]
            elif source[at].attr == SHIFTED_EXP_SUM:
                term = Value.at(body, moved[x])
                term = term if inside is None else where(inside, term, -math.inf)
                peak = _row_maximum(term)
                parts = [peak.position, row_sum(exp(term - peak)).position]
            else:
                # Measured from the first element, the chunks' means keep their digits.
                at_start: dict[Expr, Index] = dict.fromkeys(self.kernel.inner, 0)
                first = body.splice(source, at_start, only=needed(source, [x]))[x]
                shifted = Value.at(body, moved[x]) - Value.at(body, first)
                points = points_of(inner)
                parts = [part.position for part in summary(shifted, points, inside)]
            for part, access in zip(parts, accesses):
                body.add(Instr("store", source[at].dtype, (part,), access))
        outer = (self.chunk, *self.kernel.outer)
        return replace(self.kernel, outer=outer, inner=inner, body=tuple(body.instrs))

    def _combining(
        self, partials: dict[int, list[Access]], effects: list[int], handed_on: list[int]
    ) -> Kernel:
        body = Body()
        combined: dict[Access, int] = {}
        for at, accesses in partials.items():
            reduce = self.kernel.body[at]
            parts = [Value(body, Instr("load", reduce.dtype, (), access)) for access in accesses]
            self.results[at] = result = self._buffer(at, self.kernel.outer)
            combined[result] = _merged(reduce, parts, None)
            body.add(Instr("store", reduce.dtype, (combined[result],), result))

        def emit(instr: Instr) -> int:
            is_fresh = instr.op == "load" and instr.attr in combined
            return combined[instr.attr] if is_fresh else body.add(instr)

        source, live = self._reading_results([*effects, *handed_on])
        moved = body.splice(source, emit=emit, only=live)
        for at in handed_on:
            self.results[at] = self._buffer(at, self.kernel.outer)
            body.add(Instr("store", source[at].dtype, (moved[at],), self.results[at]))
        inner = (self.chunk,) if partials else ()
        return replace(self.kernel, inner=inner, body=tuple(body.instrs))

    def _finishing(
        self, partials: dict[int, list[Access]], stores: list[int], piece: int
    ) -> Kernel:
        """Write the last sweep. The first points of each piece also load one chunk's results."""
        (cut,), body = self.kernel.inner, Body()
        count, within = (cut.extent + piece - 1) // piece, var("within", piece)
        number: Index = 0 if count == 1 else var("piece", count)
        is_chunk = (lift(body, within, torch.int64) < self.chunk.extent).position
        combined: dict[Access, int] = {}
        for at, accesses in partials.items():
            reduce = self.kernel.body[at]
            places = [x._replace(index=substitute(x.index, {self.chunk: within})) for x in accesses]
            parts = [Value(body, Instr("load", reduce.dtype, (is_chunk,), x)) for x in places]
            self.results[at] = result = self._buffer(at, self.kernel.outer)
            combined[result] = _merged(reduce, parts, is_chunk)
        masked, _ = masking_rows(body, number * piece + within, cut.extent, count * piece)

        def emit(instr: Instr) -> int:
            is_fresh = instr.op == "load" and instr.attr in combined
            return combined[instr.attr] if is_fresh else masked(instr)

        source, live = self._reading_results(stores)
        body.splice(source, {cut: number * piece + within}, emit, live)
        outer = (*self.kernel.outer, *([number] if isinstance(number, Expr) else []))
        return replace(self.kernel, outer=outer, inner=(within,), body=pruned(body.instrs))

    def _reading_results(self, roots: list[int]) -> tuple[list[Instr], list[int]]:
        """Give the body with those values loaded, and what the roots need of it."""
        source = list(self.kernel.body)
        for at, access in self.results.items():
            source[at] = Instr("load", source[at].dtype, (), access)
        return source, needed(source, roots)

    def _buffer(self, at: int, loops: tuple[Expr, ...]) -> Access:
        return self.new_buffer(self.kernel.body[at].dtype, loops)


def _merged(reduce: Instr, parts: list[Value], mask: int | None) -> int:
    """Combine what the chunks left. Where the mask is false, that was loaded as zeros."""
    body, first = parts[0].body, parts[0].position
    if reduce.attr == SQUARED_DEVIATIONS:
        return _merged_deviations(*parts).position
    if reduce.attr == SHIFTED_EXP_SUM:
        peak = Value.at(body, selected(body, mask, first, -math.inf))
        # A chunk that is all minus infinity has a sum of NaN, and no weight.
        total = where(peak == -math.inf, 0, parts[1])
        return row_sum(total * exp(peak - _row_maximum(peak))).position
    identity = IDENTITIES[reduce.attr](reduce.dtype)
    return body.add(reduce._replace(args=(selected(body, mask, first, identity),)))


def _row_maximum(x: Value) -> Value:
    return Value(x.body, Instr("reduce", x.dtype, (x.position,), "maximum"))


def _merged_deviations(count: Value, total: Value, squares: Value) -> Value:
    """Merge chunks by Chan's formula. One past the end of the row has a count of zero."""
    gap = total / maximum(count, 1) - row_sum(total) / row_sum(count)
    return row_sum(squares + count * gap * gap)
