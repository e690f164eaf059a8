"""Column mode for tall matrices: a few rows at a time across a wide tile, so memory is read in
long runs. Between such bands the running values wait in arrays on the stack."""

from functools import partial

import torch

from ...ir.kernel import Instr
from ...ir.ops import IDENTITIES
from ...ir.rows import Rows, Sweep
from .accumulate import Accumulator, Blocks, identity_of, is_float_sum, needs_blocks
from .loops import Level, Span, nest, run, steps_of
from .point import Point
from .strategy import Strategy
from .sweeps import advance, carried_by, finish_row, unless_empty
from .writer import ELEMENTS, Val, Writer, constant

_BAND = 8  # Rows read side by side. Prefetchers follow only so many streams.
_TILE_BYTES = 1 << 15


class ColumnWriter:
    def __init__(self, w: Writer, strategy: Strategy, rows: Rows, across: Level) -> None:
        self.w, self.kernel, self.rows, self.across = w, strategy.kernel, rows, across
        body = self.kernel.body
        carried = {at for sweep in rows.sweeps for at in carried_by(self.kernel, sweep)}
        self.tile = max(1, _TILE_BYTES // (8 * max(1, len(carried)) * across.width))  # In steps.
        columns = self.tile * across.width
        self.arrays = {
            at: w.alloca(f"[{columns} x {_waiting(body[at])}]") for at in sorted(carried)
        }

    def write(self, tile: Point) -> None:
        w, kernel, span = self.w, self.kernel, tile.spans[self.across.var]
        height = tile.indices.first(kernel.inner[0].extent)
        done: list[int] = []  # The reductions that are complete.

        def band(sweep: Sweep, rows: Span, column: Point) -> None:
            column.values |= {at: self._fetch(at, tile, column) for at in done}
            self._write_band(sweep, rows, tile, column)

        def finish(column: Point) -> None:
            column.values |= {at: self._fetch(at, tile, column) for at in done}
            finish_row(column, self.rows)

        for sweep in self.rows.sweeps:
            carried = carried_by(kernel, sweep)
            self._reset(carried, w.binary("sub", span[1], span[0]))
            with unless_empty(tile, kernel.inner), w.loop(constant(0), height, _BAND, True) as top:
                rows = (top, w.intrinsic("smin", w.binary("add", top, _BAND), height))
                run(tile, self.across, span, partial(band, sweep, rows))
            done += [at for at in carried if kernel.body[at].op == "reduce"]
        run(tile, self.across, span, finish)

    def _write_band(self, sweep: Sweep, rows: Span, tile: Point, column: Point) -> None:
        w, body, lanes = self.w, self.kernel.body, column.lanes.width
        first, *rest = map(Level, self.kernel.inner)
        is_long = needs_blocks(steps_of(rest) * _BAND)
        accumulators = {}
        for at in carried_by(self.kernel, sweep):
            # A band is one block of a float sum. Anything else goes on from where it was.
            is_block = is_float_sum(body[at])
            start = identity_of(body[at], lanes) if is_block else self._fetch(at, tile, column)
            accumulators[at] = Accumulator(w, body[at], start, lanes, is_long)
        blocks = Blocks(w, list(accumulators.values()))

        def visit(point: Point) -> None:
            advance(point, sweep, accumulators)
            blocks.count()

        run(column, first, rows, lambda point: nest(point, rest, visit))
        for at, accumulator in accumulators.items():
            value, home = accumulator.result(), self._home(at, tile, column)
            if is_float_sum(body[at]):
                total = w.load(home, "double", lanes)
                value = w.binary("fadd", total, w.convert("fpext", value, "double"))
            w.store(home, w.convert("zext", value, _waiting(body[at])))

    def _home(self, at: int, tile: Point, column: Point) -> Val:
        w, (var, width, _, _) = self.w, self.across
        origin = w.binary("mul", tile.spans[var][0], width)
        offset = w.binary("sub", column.named[var.name], origin)
        return w.offset(self.arrays[at], _waiting(self.kernel.body[at]), offset)

    def _fetch(self, at: int, tile: Point, column: Point) -> Val:
        instr = self.kernel.body[at]
        value = self.w.load(self._home(at, tile, column), _waiting(instr), column.lanes.width)
        narrow = "fptrunc" if is_float_sum(instr) else "trunc"
        return self.w.convert(narrow, value, ELEMENTS[instr.dtype])

    def _reset(self, carried: list[int], steps: Val) -> None:
        w, width = self.w, self.across.width
        with w.loop(constant(0), w.binary("mul", steps, width), width, runs=True) as column:
            for at in carried:
                instr = self.kernel.body[at]
                start = constant(IDENTITIES[instr.attr](instr.dtype), _waiting(instr), width)
                w.store(w.offset(self.arrays[at], start.element, column), start)


def _waiting(instr: Instr) -> str:
    """Returns the type of a running value in its array."""
    if is_float_sum(instr):
        return "double"
    return "i8" if instr.dtype is torch.bool else ELEMENTS[instr.dtype]
