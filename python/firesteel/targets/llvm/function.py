"""A kernel as one LLVM function: `i32 name(ptr arguments, i64 part, i64 parts)`.

It runs one of `parts` shares of the work and returns 0, or the number of its first failed check.
If its sizes are symbolic, `parts == 0` asks it how many shares the work is worth.
"""

from typing import NamedTuple

from ...ir.kernel import Failure, Kernel, signature
from ...ir.rows import split_rows
from ...ir.target import KernelRequest
from .columns import ColumnWriter
from .expand import expanded
from .indices import Lanes, is_at_least
from .isa import Cpu
from .loops import Level, Visit, nest, run, share, steps_of, values_in
from .point import KernelScope, Point
from .products import with_distant_rows
from .row_tiles import RowTileWriter, suits_tiles
from .strategy import Strategy
from .sweeps import RowWriter, is_repeatable
from .transpose import TransposeWriter
from .writer import Val, Writer, constant

# The instructions that a thread must be given to be worth waking.
GRAIN = 16384
_MOST_PARTS = 1 << 16
_BAND = 8
_ANY_LENGTH = 1 << 30


class Function(NamedTuple):
    text: str
    failures: tuple[Failure, ...]
    parts: int | None  # How many shares the work is worth; None if the function must be asked.


def write_function(request: KernelRequest, cpu: Cpu, is_shared: bool = True) -> Function:
    """Writes the function. Unless `is_shared`, one call does all of the work."""
    kernel = with_distant_rows(request.kernel, request.hints, is_repeatable(request.kernel.body))
    is_product, kernel = kernel is not request.kernel, expanded(kernel, cpu)
    strategy = Strategy(kernel, request.hints, cpu)
    w = Writer(cpu)
    frame = KernelScope(w, kernel)
    point = Point(frame, _arguments(w, request.kernel), {}, Lanes())
    for var in kernel.outer:
        if not is_at_least(var.extent, 1):
            empty = w.binary("icmp slt", point.indices.first(var.extent), 1)
            w.return_if(empty, lambda: constant(0, "i32"))
    parts = _write_worth(point, strategy) if is_shared else 1

    loops, visit = _arrange(point, strategy, is_product)
    w.store(frame.first_failure, constant(-1, "i32"))
    if parts is not None and parts <= 1:
        nest(point, loops, visit)
    else:
        share(point, loops, Val("%part", "i64"), Val("%parts", "i64"), visit)
    frame.free()
    w.line(f"  ret {w.binary('add', w.load(frame.first_failure, 'i32'), 1)}")

    bits = 32 * cpu.lanes
    attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    attributes += f' "tune-cpu"="{cpu.tuned_for}"'
    name = f"kernel.{request.name}"  # No function that it calls can have this name.
    head = f"define i32 @{name}(ptr %arguments, i64 %part, i64 %parts) {attributes} {{"
    text = "\n".join([head, w.text(), "}", *w.globals.values(), ""])
    return Function(text, tuple(frame.failures), parts)


def _arguments(w: Writer, kernel: Kernel) -> dict[str, Val]:
    buffers, symbols, scalars = signature(kernel)
    elements = dict.fromkeys(buffers, "ptr")
    elements |= {symbol.name: "i64" for symbol in symbols} | dict.fromkeys(scalars, "double")
    return {
        name: w.load(w.offset(Val("%arguments", "ptr"), "i64", slot), element)
        for slot, (name, element) in enumerate(elements.items())
    }


def _arrange(point: Point, strategy: Strategy, is_product: bool) -> tuple[list[Level], Visit]:
    """Returns the outer loops, and what writes all that is inside them."""
    w, kernel, vector = point.w, strategy.kernel, strategy.vector
    rows = split_rows(kernel)
    loops = [Level(var) for var in kernel.outer if var != vector]
    if vector is None or vector in kernel.inner:
        writer = RowWriter(point, strategy, rows)
        if is_product and suits_tiles(kernel, rows):
            tiled = RowTileWriter(writer)
            return [*loops[:-1], tiled.level], tiled.write
        return loops, writer.write
    along = Level(vector, strategy.width(range(len(kernel.body))))
    if strategy.transposition is not None:
        turner = TransposeWriter(w, strategy, rows, along)
        loops = [loop for loop in loops if loop.var != turner.down]
        tiles = [Level(turner.down, turner.height, tile=1), along._replace(tile=turner.tile)]
        return loops + tiles, turner.write
    if strategy.tiles_columns():
        columns = ColumnWriter(w, strategy, rows, along)
        return [*loops, along._replace(tile=columns.tile)], columns.write
    along = along._replace(repeats=is_repeatable(kernel.body))
    write = RowWriter(point, strategy, rows).write
    if (down := strategy.repeats_columns()) is None:
        return [*loops, along], write
    # A band of rows goes inside the vector's loop, so that what they share is computed once.
    bands = Level(down, _BAND, tile=1)

    def band(tile: Point) -> None:
        rows = values_in(tile, bands)
        run(tile, along, tile.spans[vector], lambda column: run(column, Level(down), rows, write))

    return [*loops[:-1], bands, along._replace(tile=_ANY_LENGTH)], band


def _write_worth(point: Point, strategy: Strategy) -> int | None:
    w, kernel = point.w, strategy.kernel
    points, rows = (steps_of([*map(Level, loops)]) for loops in (kernel.loops, kernel.outer))
    grain = max(1, GRAIN * w.cpu.lanes // strategy.cost)
    if isinstance(rows, int) and isinstance(points, int):
        return min(rows, points // grain, _MOST_PARTS)

    def worth() -> Val:
        shares = w.binary("udiv", w.pinned(point.indices.first(points)), grain)
        for limit in (point.indices.first(rows), constant(_MOST_PARTS)):
            shares = w.intrinsic("umin", shares, limit)
        return w.convert("trunc", shares, "i32")

    w.return_if(w.binary("icmp eq", Val("%parts", "i64"), 0), worth)
    return None
