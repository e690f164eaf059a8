"""Column mode for tall matrices: a few rows at a time across a wide tile, so memory is read in
long runs. Between such bands the running values wait in arrays on the stack."""

from functools import partial

import torch

from ...ir.kernel import Instr
from ...ir.rows import Rows, Sweep
from .accumulate import BLOCK, Accumulator, Blocks, identity_of, is_float_sum
from .loops import Loop, nest, run, steps_of
from .point import Point
from .strategy import Strategy
from .sweeps import advance, carried_by, finish_row, unless_empty
from .writer import ELEMENTS, Val, Writer, constant

_BAND = 8  # Rows read side by side. Prefetchers follow only so many streams.
_TILE_BYTES = 1 << 15


class ColumnWriter:
    def __init__(self, w: Writer, strategy: Strategy, rows: Rows, across: Loop) -> None:
        self.w, self.kernel, self.rows, self.across = w, strategy.kernel, rows, across
        body = self.kernel.body
        carried = {at for sweep in rows.sweeps for at in carried_by(self.kernel, sweep)}
        self.tile = max(1, _TILE_BYTES // (8 * max(1, len(carried)) * across.width))  # In steps.
        columns = self.tile * across.width
        self.arrays = {
            at: w.alloca(f"[{columns} x {_waiting(body[at])}]") for at in sorted(carried)
        }

    def write(self, tile: Point) -> None:
        w, span = self.w, tile.spans[self.across.var]
        origin = w.binary("mul", span[0], self.across.width)
        done: list[int] = []

        def home(at: int, column: Point) -> Val:
            offset = w.binary("sub", column.named[self.across.var.name], origin)
            return w.offset(self.arrays[at], _waiting(self.kernel.body[at]), offset)

        def fetch(at: int, column: Point) -> Val:
            instr = self.kernel.body[at]
            value = w.load(home(at, column), _waiting(instr), column.lanes.width)
            return w.convert(
                "fptrunc" if is_float_sum(instr) else "trunc", value, ELEMENTS[instr.dtype]
            )

        def band(sweep: Sweep, rows: tuple[Val, Val], column: Point) -> None:
            body, lanes = self.kernel.body, column.lanes.width
            column.values |= {at: fetch(at, column) for at in done}
            first, *rest = map(Loop, self.kernel.inner)
            steps = steps_of(rest) * _BAND
            is_long = not isinstance(steps, int) or steps > 2 * BLOCK
            accumulators = {}
            for at in carried_by(self.kernel, sweep):
                start = (
                    identity_of(body[at], lanes) if is_float_sum(body[at]) else fetch(at, column)
                )
                accumulators[at] = Accumulator(w, body[at], start, lanes, is_long)
            blocks = Blocks(w, list(accumulators.values()))

            def visit(point: Point) -> None:
                advance(point, sweep, accumulators)
                blocks.count()

            run(column, first, rows, lambda point: nest(point, rest, visit))
            for at, accumulator in accumulators.items():
                value = accumulator.result()
                if is_float_sum(body[at]):
                    total = w.load(home(at, column), "double", lanes)
                    value = w.binary("fadd", total, w.convert("fpext", value, "double"))
                w.store(home(at, column), w.convert("zext", value, _waiting(body[at])))

        def finish(column: Point) -> None:
            column.values |= {at: fetch(at, column) for at in done}
            finish_row(column, self.rows)

        for sweep in self.rows.sweeps:
            carried = carried_by(self.kernel, sweep)
            self._reset(carried, w.binary("sub", span[1], span[0]))
            height = tile.indices.first(self.kernel.inner[0].extent)
            with (
                unless_empty(tile, self.kernel.inner),
                w.loop(constant(0), height, _BAND, True) as top,
            ):
                rows = (top, w.intrinsic("smin", w.binary("add", top, _BAND), height))
                run(tile, self.across, span, partial(band, sweep, rows))
            done += [at for at in carried if self.kernel.body[at].op == "reduce"]
        run(tile, self.across, span, finish)

    def _reset(self, carried: list[int], steps: Val) -> None:
        w, width = self.w, self.across.width
        with w.loop(constant(0), w.binary("mul", steps, width), width, runs=True) as column:
            for at in carried:
                instr = self.kernel.body[at]
                start = (
                    w.convert("zext", identity_of(instr, width), _waiting(instr))
                    if not is_float_sum(instr)
                    else constant(0.0, "double", width)
                )
                w.store(w.offset(self.arrays[at], start.element, column), start)


def _waiting(instr: Instr) -> str:
    """The type of a running value in its array."""
    if is_float_sum(instr):
        return "double"
    return "i8" if instr.dtype is torch.bool else ELEMENTS[instr.dtype]
