"""Map kernels with transposed loads. Each tile of such a load is first turned, in registers, into
an array on the stack, from which the body reads whole vectors."""

from collections.abc import Callable
from functools import partial

import torch

from ..._core.index import proves_divisible, stride, variables
from ...ir.kernel import ACCESSES, Instr, mask_of
from ...ir.rows import Rows
from .indices import is_at_least, terms_of
from .loops import Level, run, values_in
from .memory import in_memory
from .point import Point
from .prefetch import prefetch
from .strategy import Strategy
from .sweeps import finish_row
from .writer import Val, Writer, constant

_COLUMNS = 64
_TILE_BYTES = 1 << 14
# The last block of a loop steps back to end at the end, maybe out of its tile. This margin also
# keeps the rows of an array out of each other's cache sets.
_MARGIN = 48

Range = tuple[Val, Val]
Cell = Callable[[Val, Val], Val]  # Where the array holds a row's element in a column.


class TransposeWriter:
    """A tile's rows run along `down`, and its columns along the vector's loop."""

    def __init__(self, w: Writer, strategy: Strategy, rows: Rows, along: Level) -> None:
        assert strategy.transposition is not None
        self.w, self.body, self.rows, self.along = w, strategy.kernel.body, rows, along
        self.down, loads = strategy.transposition
        self.tile = max(1, _COLUMNS // along.width)  # In steps of the vector's loop.
        size = sum(self.body[at].dtype.itemsize for at in loads)
        self.height = max(16, _TILE_BYTES // (self.tile * along.width * size) // 16 * 16)
        self.pitch = self.tile * along.width + _MARGIN
        self.arrays = {
            at: w.alloca(f"[{(self.height + 16) * self.pitch} x {in_memory(self.body[at].dtype)}]")
            for at in loads
        }
        self.prefetches = strategy.prefetches_tiles()
        self.contiguous = [
            instr
            for instr in self.body
            if instr.op in ACCESSES
            and mask_of(instr) is None
            and variables(instr.attr.index) <= set(strategy.kernel.outer)
            and stride(instr.attr.index, along.var) == 1
        ]

    def write(self, tile: Point) -> None:
        w = self.w
        rows, columns = (
            values_in(tile, loop) for loop in (Level(self.down, self.height), self.along)
        )

        def cell(at: int, row: Val, column: Val) -> Val:
            element = in_memory(self.body[at].dtype)
            start = w.binary("add", w.binary("mul", rows[0], self.pitch), columns[0])
            corner = w.binary("sub", constant(16 * self.pitch + _MARGIN), start)
            pointer = w.offset(self.arrays[at], element, corner)
            pointer = w.offset(pointer, element, w.binary("mul", row, self.pitch))
            return w.offset(pointer, element, column)

        def turned(at: int, point: Point) -> Val:
            pointer = cell(at, point.named[self.down.name], point.named[self.along.var.name])
            _, width, live, _ = point.lanes
            count = live if isinstance(live, int) else width
            value = w.padded(w.load(pointer, in_memory(self.body[at].dtype), count), width)
            return w.binary("icmp ne", value, 0) if self.body[at].dtype is torch.bool else value

        def visit(point: Point) -> None:
            point.given = {at: partial(turned, at) for at in self.arrays}
            if self.prefetches and point.lanes.live is None:
                for access in self.contiguous:
                    prefetch(point, access, _COLUMNS, point.lanes.width)
            finish_row(point, self.rows)

        for at in self.arrays:
            self._stage(tile, self.body[at], rows, columns, partial(cell, at))
        span = tile.spans[self.along.var]
        run(tile, Level(self.down), rows, lambda row: run(row, self.along, span, visit))

    def _stage(self, tile: Point, load: Instr, rows: Range, columns: Range, cell: Cell) -> None:
        w, first = self.w, tile.indices.first
        group = 16 // load.dtype.itemsize  # Shuffles are cheap within 16 bytes.
        height, width = self.down.extent, self.along.var.extent
        groups = min(w.cpu.lanes // 4, 2)
        if isinstance(width, int) and width < group * groups:
            groups = 1
        if is_at_least(height, group) and is_at_least(width, group * groups):
            self._turn(tile, load, rows, columns, cell, group, groups)
            return
        tall = w.binary("icmp sge", first(height), group)
        fits = w.binary("and", tall, w.binary("icmp sge", first(width), group * groups))
        with w.when(fits):
            self._turn(tile, load, rows, columns, cell, group, groups)
        with w.when(w.binary("xor", fits, True), rarely=True):
            self._turn(tile, load, rows, columns, cell, 1, 1)

    def _turn(
        self,
        tile: Point,
        load: Instr,
        rows: Range,
        columns: Range,
        cell: Cell,
        group: int,
        groups: int,
    ) -> None:
        """Transposes a tile, in blocks of `group` rows and `group * groups` columns."""
        w, first, element = self.w, tile.indices.first, in_memory(load.dtype)
        down, along, wide = self.down, self.along.var, group * groups
        step = stride(load.attr.index, along)
        assert step is not None
        is_flipped = stride(load.attr.index, down) == -1

        with w.loop(*columns, wide, runs=True) as column:
            column = w.intrinsic("smin", column, first(along.extent - wide))
            with w.loop(*rows, group, runs=True) as row:
                if not proves_divisible(down.extent, group):
                    row = w.intrinsic("smin", row, first(down.extent - group))
                point = tile.at(along, column).at(down, row)
                base = point.named[load.attr.buffer]
                corner = point.indices.pointer(base, element, terms_of(load.attr.index))
                corner = w.offset(corner, element, 1 - group if is_flipped else 0)
                pieces = [
                    w.load(w.offset(corner, element, first(step * at)), element, group)
                    for at in range(wide)
                ]
                if self.prefetches:
                    for at in range(wide):
                        prefetch(point, load, step * (at + _COLUMNS), 1)
                vectors = [w.joined(pieces[at::group]) for at in range(group)]
                for at, vector in enumerate(_transposed(w, vectors)[:: -1 if is_flipped else 1]):
                    w.store(w.offset(cell(row, column), element, at * self.pitch), vector)


def _transposed(w: Writer, vectors: list[Val]) -> list[Val]:
    """Transposes each square of `len(vectors)` lanes, interleaving first vectors with last."""
    group, lanes = len(vectors), vectors[0].lanes
    half = group // 2
    low = [at // group * group + at % group // 2 + at % 2 * lanes for at in range(lanes)]
    high = [pick + half for pick in low]
    for _ in range(group.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [w.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
    return vectors
