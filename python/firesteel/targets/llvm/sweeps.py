"""The passes over a row, or over a vector of rows, whose running values stay in registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from ..._core.index import Expr, stride
from ...ir.kernel import EFFECTS, Instr, Kernel, points_of
from ...ir.layout import place_among
from ...ir.rows import Rows, Sweep
from .accumulate import Accumulator, Blocks, PairSum, identity_of, needs_blocks
from .indices import is_at_least
from .keep import kept_values
from .loops import Level, nest, steps_of
from .memory import LaneAccess
from .point import Point
from .prefetch import prefetch
from .products import is_fusing_product, is_product_of_bytes
from .strategy import Strategy
from .writer import Val


def is_repeatable(body: Sequence[Instr]) -> bool:
    """Whether its effects may happen twice."""
    loaded = {instr.attr.buffer for instr in body if instr.op == "load"}
    return not any(
        instr.op == "scatter" or (instr.op == "store" and instr.attr.buffer in loaded)
        for instr in body
    )


@contextmanager
def unless_empty(point: Point, loops: Sequence[Expr]) -> Iterator[None]:
    w = point.w
    extents = [var.extent for var in loops if not is_at_least(var.extent, 1)]
    if not extents:
        yield
        return
    tests = [w.binary("icmp sgt", point.indices.first(extent), 0) for extent in extents]
    with w.when(reduce(partial(w.binary, "and"), tests)):
        yield


def advance(
    point: Point, sweep: Sweep, accumulators: dict[int, Accumulator], also: Sequence[int] = ()
) -> None:
    """Writes one point of a sweep. `also` names more values to compute."""
    body = point.frame.body

    def add(at: int, point: Point) -> Val:
        return accumulators[at].add(point, point.values[body[at].args[0]])

    scans = {at: partial(add, at) for at in accumulators if body[at].op == "scan"}
    point.running = {at: scan for at, scan in scans.items() if at not in point.given}
    reductions = [at for at in accumulators if at not in scans]
    effects = [at for at in sweep.inside if body[at].op in EFFECTS]
    point.run([*also, *[body[at].args[0] for at in reductions], *effects])
    for at in reductions:
        term, accumulator = body[body[at].args[0]], accumulators[at]
        is_whole = point.lanes.live is None and point.lanes.width == accumulator.lanes
        if is_whole and body[at].attr == "add" and is_fusing_product(body, term):
            accumulator.add_product(*[point.values[factor] for factor in term.args[:2]])
        else:
            add(at, point)


def carried_by(kernel: Kernel, sweep: Sweep) -> list[int]:
    return [at for at in sweep.inside if kernel.body[at].op in ("reduce", "scan")]


def finish_row(row: Point, rows: Rows) -> None:
    row.run(at for at in rows.after if row.frame.body[at].op in EFFECTS)


class RowWriter:
    def __init__(self, point: Point, strategy: Strategy, rows: Rows) -> None:
        self.w, self.strategy, self.kernel, self.rows = point.w, strategy, strategy.kernel, rows
        self.kept = kept_values(strategy, rows.sweeps)
        self.arrays = {
            at: point.frame.array(
                point.indices.first(points_of(self.kernel.inner)), self.kernel.body[at].dtype
            )
            for at, kept in self.kept.items()
            if kept.output is None
        }
        later = range(1, len(rows.sweeps)) if strategy.prefetches_rows() else ()
        self.prefetcher = max(later, key=self._new_work, default=None)

    def write(self, row: Point) -> None:
        """Writes all that happens at one outer point, or at one vector of them."""
        self.sweep(row)
        finish_row(row, self.rows)

    def sweep(self, row: Point) -> None:
        for number, sweep in enumerate(self.rows.sweeps):
            self._write_sweep(row, number, sweep)

    def _write_sweep(self, row: Point, number: int, sweep: Sweep) -> None:
        w, kernel, body = self.w, self.kernel, self.kernel.body
        earlier = [at for at, kept in self.kept.items() if kept.sweep < number]
        keeping = [at for at, k in self.kept.items() if k.sweep == number and not k.is_stored]
        roots = [at for at in sweep.inside if body[at].op in EFFECTS or body[at].op == "reduce"]
        computed = row.frame.needed([*roots, *keeping], {*earlier, *row.values})
        computed = [at for at in computed if at not in row.values]
        carried = [at for at in carried_by(kernel, sweep) if at in computed and at not in earlier]
        loops = [Level(var) for var in kernel.inner]
        if (vector := kernel.inner[-1]) == self.strategy.vector:
            in_place = any(not self.kept[at].is_stored and at not in self.arrays for at in earlier)
            repeats = not carried and not in_place and is_repeatable(body)
            loops[-1] = Level(vector, self.strategy.width(computed), repeats)
        is_long, results = needs_blocks(steps_of(loops)), row.lanes.width
        lanes = max(results, loops[-1].width)
        accumulators = {at: self._accumulator(at, lanes, results, is_long) for at in carried}
        blocks = Blocks(w, list(accumulators.values()))

        def visit(point: Point) -> None:
            point.given = {at: partial(self._read_back, at) for at in earlier}
            if number == self.prefetcher:
                self._prefetch_next_row(point)
            advance(point, sweep, accumulators, keeping)
            for at in keeping:
                self._place(at, point).store(point.values[at])
            blocks.count()

        with unless_empty(row, kernel.inner):
            nest(row.copy(), loops, visit)
        for at in carried:
            if body[at].op == "reduce":
                row.values[at] = accumulators[at].result()

    def _accumulator(self, at: int, lanes: int, results: int, is_long: bool) -> Accumulator:
        body, instr = self.kernel.body, self.kernel.body[at]
        is_dot = (instr.op, instr.attr) == ("reduce", "add") and results == 1 and lanes >= 4
        if is_dot and is_product_of_bytes(body, body[instr.args[0]]):
            return PairSum(self.w, instr, identity_of(instr, lanes // 2), results, is_long)
        return Accumulator(self.w, instr, identity_of(instr, lanes), results, is_long)

    def _new_work(self, number: int) -> int:
        return len(set(self.rows.sweeps[number].inside) - set(self.rows.sweeps[number - 1].inside))

    def _place(self, at: int, point: Point) -> LaneAccess:
        output, dtype = self.kept[at].output, self.kernel.body[at].dtype
        if output is None:
            index = place_among(self.kernel.inner)
            return LaneAccess(point.indices, self.arrays[at], dtype, index, None)
        return LaneAccess(point.indices, point.named[output.buffer], dtype, output.index, None)

    def _read_back(self, at: int, point: Point) -> Val:
        return self._place(at, point).load(changes=True)

    def _prefetch_next_row(self, point: Point) -> None:
        """Fetches the next row. Only the first sweep waits for memory, so a later one does this."""
        kernel, (vector, width, live, _) = self.kernel, point.lanes
        if vector is None or live is not None:
            return
        for at in self.rows.sweeps[0].inside:
            op, _, _, access = kernel.body[at]
            if op != "load" or point.frame.operands[at] or stride(access.index, vector) != 1:
                continue
            if ahead := stride(access.index, kernel.outer[-1]):
                prefetch(point, kernel.body[at], ahead, width)
