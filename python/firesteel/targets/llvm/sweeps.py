"""The passes over a row: reductions, scans, and the effects at each point."""

from contextlib import nullcontext
from functools import partial, reduce

from ..._core.index import Expr
from ...ir.kernel import EFFECTS, Index, Instr, Kernel
from ...ir.ops import IDENTITIES
from ...ir.rows import Rows, Sweep
from . import spell
from .indices import is_at_least
from .loops import Loop, fitted, nest
from .memory import live_mask
from .point import Point
from .strategy import cost_of, is_serial
from .writer import ELEMENTS, Val, Writer, constant

# A float sum moves into a float64 total after this many additions to each lane.
BLOCK = 64


class Accumulator:
    """The running value of a reduction or a scan, for each lane."""

    def __init__(self, w: Writer, instr: Instr, lanes: int, results: int, is_long: bool) -> None:
        """`results` is `lanes` if each lane has a row of its own, and 1 if they share a row."""
        self.w, self.lanes, self.results = w, lanes, results
        self.op, self.dtype, self.element = instr.attr, instr.dtype, ELEMENTS[instr.dtype]
        self.identity = IDENTITIES[self.op](self.dtype)
        self.start = constant(self.identity, self.element, lanes)
        self.slot = w.alloca(self.start.type)
        w.store(self.slot, self.start)
        self.total: Val | None = None
        if is_long and instr.op == "reduce" and self.op == "add" and self.dtype.is_floating_point:
            self.total_lanes = max(results, min(lanes, w.cpu.lanes // 2))
            zeros = constant(0.0, "double", self.total_lanes)
            self.total = w.alloca(zeros.type)
            w.store(self.total, zeros)

    def add(self, point: Point, value: Val) -> Val:
        w = self.w
        if self.results == 1 and self.lanes > 1:
            value = w.splat(value, point.lanes.width)
            if (live := live_mask(point.indices)) is not None:
                value = w.select(live, value, self.identity)
            value = w.padded(value, self.lanes, self.identity)
        value = self._combined(w.splat(value, self.lanes), self._current())
        w.store(self.slot, value)
        return value

    def end_block(self) -> None:
        if self.total is not None:
            self.w.store(self.total, self._sum(self.total))
            self.w.store(self.slot, self.start)

    def result(self) -> Val:
        if self.total is None:
            return self._folded(self._current(), self.results)
        total = self._folded(self._sum(self.total), self.results)
        return self.w.convert("fptrunc", total, self.element)

    def _current(self) -> Val:
        return self.w.load(self.slot, self.element, self.lanes)

    def _combined(self, a: Val, b: Val) -> Val:
        return spell.operation(self.w, self.op, self.dtype, a, b)

    def _folded(self, x: Val, lanes: int) -> Val:
        while x.lanes > lanes:
            half = x.lanes // 2
            x = self._combined(self.w.part(x, 0, half), self.w.part(x, half, half))
        return x

    def _sum(self, total: Val) -> Val:
        w = self.w
        block = w.convert("fpext", self._folded(self._current(), self.total_lanes), "double")
        return w.binary("fadd", w.load(total, "double", self.total_lanes), block)


def write_row(row: Point, kernel: Kernel, rows: Rows, vector: Expr | None) -> None:
    """All that happens at one outer point, or at one vector of them."""
    for sweep in rows.sweeps:
        _write_sweep(row, kernel, sweep, vector)
    row.run(at for at in rows.after if kernel.body[at].op in EFFECTS)


def _write_sweep(row: Point, kernel: Kernel, sweep: Sweep, vector: Expr | None) -> None:
    w, body = row.w, kernel.body
    loops = [Loop(var) for var in kernel.inner]
    if vector == kernel.inner[-1]:
        loops[-1] = Loop(vector, _width([body[at] for at in sweep.inside], vector, w.cpu.lanes))
    steps: Index = 1
    for loop in loops:
        steps *= loop.steps
    is_long = not isinstance(steps, int) or steps > 2 * BLOCK
    results = row.lanes.width
    accumulators = {
        at: Accumulator(w, body[at], max(results, loops[-1].width), results, is_long)
        for at in sweep.inside
        if body[at].op in ("reduce", "scan")
    }
    reductions = [at for at in accumulators if body[at].op == "reduce"]
    roots = [body[at].args[0] for at in reductions]
    roots += [at for at in sweep.inside if body[at].op in EFFECTS]
    blocked = [a for a in accumulators.values() if a.total is not None]
    if blocked:
        count = w.alloca("i32")
        w.store(count, constant(BLOCK, "i32"))

    def scanned(at: int, point: Point) -> Val:
        return accumulators[at].add(point, point.values[body[at].args[0]])

    def visit(point: Point) -> None:
        point.given = {at: partial(scanned, at) for at in accumulators if at not in reductions}
        point.run(roots)
        for at in reductions:
            accumulators[at].add(point, point.values[body[at].args[0]])
        if blocked:
            left = w.binary("sub", w.load(count, "i32"), 1)
            w.store(count, left)
            with w.when(w.binary("icmp eq", left, 0), rarely=True):
                w.store(count, constant(BLOCK, "i32"))
                for accumulator in blocked:
                    accumulator.end_block()

    extents = [var.extent for var in kernel.inner if not is_at_least(var.extent, 1)]
    tests = [w.binary("icmp sgt", row.indices.first(extent), 0) for extent in extents]
    with w.when(reduce(partial(w.binary, "and"), tests)) if tests else nullcontext():
        nest(row.copy(), loops, visit)
    for at in reductions:
        row.values[at] = accumulators[at].result()


def _width(instrs: list[Instr], vector: Expr, native: int) -> int:
    """A short body gets several vectors to a step, so that no accumulator is waited for."""
    if is_serial(instrs):
        return 1
    reductions = sum(instr.op == "reduce" for instr in instrs)
    cost = sum(map(cost_of, instrs))
    vectors = 1 if not reductions or cost > 12 else 4 if cost <= 4 else 2
    extent = vector.extent
    while isinstance(extent, int) and vectors > 1 and extent < 2 * vectors * native:
        vectors //= 2
    return fitted(vectors * native, extent)
