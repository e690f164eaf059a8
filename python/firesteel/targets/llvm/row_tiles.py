"""Rows of a matrix by a vector, a tile at a time: first their sums, and then all that follows.

For a row of a few hundred terms, an activation in scalar code would take a third of the time.
"""

from ...ir.kernel import Kernel
from ...ir.rows import Rows
from .loops import Level, run, values_in
from .memory import in_memory
from .point import Point
from .strategy import fitted
from .sweeps import RowWriter, carried_by, finish_row
from .writer import Val

_STEPS = 8


def suits_tiles(kernel: Kernel, rows: Rows) -> bool:
    """Whether the rows give only sums, on which some work is left to do."""
    carried = [kernel.body[at] for sweep in rows.sweeps for at in carried_by(kernel, sweep)]
    are_sums = all((x.op, x.attr) == ("reduce", "add") and x.dtype.itemsize > 1 for x in carried)
    return are_sums and len(rows.after) > 2 * len(carried)


class RowTileWriter:
    def __init__(self, rows: RowWriter) -> None:
        self._rows, w, kernel = rows, rows.w, rows.kernel
        var = kernel.outer[-1]
        self.level = Level(var, fitted(w.cpu.lanes, var.extent), tile=_STEPS)
        sums = [at for sweep in rows.rows.sweeps for at in carried_by(kernel, sweep)]
        self._elements = {at: in_memory(kernel.body[at].dtype) for at in sums}
        self._arrays = {
            at: w.alloca(f"[{_STEPS * self.level.width} x {element}]")
            for at, element in self._elements.items()
        }

    def write(self, tile: Point) -> None:
        w, var, span = tile.w, self.level.var, values_in(tile, self.level)

        def home(at: int, point: Point) -> Val:
            offset = w.binary("sub", point.named[var.name], span[0])
            return w.offset(self._arrays[at], self._elements[at], offset)

        def add_up(row: Point) -> None:
            self._rows.sweep(row)
            for at in self._arrays:
                w.store(home(at, row), row.values[at])

        def finish(point: Point) -> None:
            for at, element in self._elements.items():
                point.values[at] = w.load(home(at, point), element, point.lanes.width)
            finish_row(point, self._rows.rows)

        run(tile, Level(var), span, add_up)
        run(tile, self.level._replace(tile=0), tile.spans[var], finish)
