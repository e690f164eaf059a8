"""The running values of reductions and scans."""

import math

from ...ir.kernel import Index, Instr
from ...ir.ops import IDENTITIES
from . import spell
from .memory import live_mask
from .point import Point
from .writer import ELEMENTS, Val, Writer, constant

# A float sum moves into a float64 total after this many additions to each lane.
BLOCK = 64


def needs_blocks(additions: Index) -> bool:
    return not isinstance(additions, int) or additions > 2 * BLOCK


def is_float_sum(instr: Instr) -> bool:
    return instr.op == "reduce" and instr.attr == "add" and instr.dtype.is_floating_point


def identity_of(instr: Instr, lanes: int) -> Val:
    return constant(IDENTITIES[instr.attr](instr.dtype), ELEMENTS[instr.dtype], lanes)


class Accumulator:
    """One running value for each lane, in registers."""

    def __init__(self, w: Writer, instr: Instr, start: Val, results: int, is_long: bool) -> None:
        """Starts the running value.

        `results` is the number of lanes if each has its own row, and 1 if they share one.
        """
        self.w, self.instr, self.lanes, self.results = w, instr, start.lanes, results
        self.slot = w.alloca(start.type)
        w.store(self.slot, start)
        self.total: Val | None = None
        if is_long and is_float_sum(instr):
            self.total_lanes = max(results, min(self.lanes, w.cpu.lanes // 2))
            zeros = constant(0.0, "double", self.total_lanes)
            self.total = w.alloca(zeros.type)
            w.store(self.total, zeros)

    def add(self, point: Point, value: Val) -> Val:
        w, identity = self.w, IDENTITIES[self.instr.attr](self.instr.dtype)
        if self.results == 1 and self.lanes > 1:
            value = w.splat(value, point.lanes.width)
            if (live := live_mask(point.indices)) is not None:
                value = w.select(live, value, identity)
            value = w.padded(value, self.lanes, identity)
            if self.instr.op == "scan":
                return w.part(self._scanned(value), 0, point.lanes.width)
        value = self._combined(w.splat(value, self.lanes), self._current())
        w.store(self.slot, value)
        return value

    def add_product(self, a: Val, b: Val) -> None:
        """Adds to a float sum with one rounding. Every lane is live."""
        self.w.store(self.slot, self.w.intrinsic("fma", a, b, self._current()))

    def end_block(self) -> None:
        if self.total is not None:
            self.w.store(self.total, self._sum(self.total))
            self.w.store(self.slot, identity_of(self.instr, self.lanes))

    def result(self) -> Val:
        if self.total is None:
            x = self._folded(self._current(), self.results)
            if self.instr.attr in ("minimum", "maximum") and self.instr.dtype.is_floating_point:
                # The plain NaN, in place of one with every bit set.
                return self.w.select(self.w.binary("fcmp ord", x, x), x, math.nan)
            return x
        total = self._folded(self._sum(self.total), self.results)
        return self.w.convert("fptrunc", total, ELEMENTS[self.instr.dtype])

    def _scanned(self, x: Val) -> Val:
        """Scans along the lanes, from a running value that is the same in all of them."""
        w, lanes, before = self.w, self.lanes, self._current()
        for bit in range(lanes.bit_length() - 1):
            # The upper half of each group of lanes takes in the last of the lower half.
            picks = [(at >> bit << bit) - 1 if at >> bit & 1 else lanes + at for at in range(lanes)]
            x = self._combined(w.shuffle(x, identity_of(self.instr, lanes), picks), x)
        w.store(self.slot, self._combined(before, w.shuffle(x, None, [lanes - 1] * lanes)))
        return self._combined(before, x)

    def _current(self) -> Val:
        return self.w.load(self.slot, ELEMENTS[self.instr.dtype], self.lanes)

    def _combined(self, a: Val, b: Val) -> Val:
        return spell.operation(self.w, self.instr.attr, self.instr.dtype, a, b)

    def _folded(self, x: Val, lanes: int) -> Val:
        while x.lanes > lanes:
            half = x.lanes // 2
            x = self._combined(self.w.part(x, 0, half), self.w.part(x, half, half))
        return x

    def _sum(self, total: Val) -> Val:
        w = self.w
        block = w.convert("fpext", self._folded(self._current(), self.total_lanes), "double")
        return w.binary("fadd", w.load(total, "double", self.total_lanes), block)


class PairSum(Accumulator):
    """Adds neighbouring integers first. For products of bytes, that takes one instruction."""

    def add(self, point: Point, value: Val) -> Val:
        w, lanes = self.w, 2 * self.lanes
        value = w.splat(value, point.lanes.width)
        if (live := live_mask(point.indices)) is not None:
            value = w.select(live, value, 0)
        value = w.padded(value, lanes)
        even, odd = (w.shuffle(value, None, range(first, lanes, 2)) for first in (0, 1))
        total = w.binary("add", w.binary("add", even, odd), self._current())
        w.store(self.slot, total)
        return total


class Blocks:
    """Counts additions, and ends the blocks of long sums."""

    def __init__(self, w: Writer, accumulators: list[Accumulator]) -> None:
        self.w = w
        self.sums = [accumulator for accumulator in accumulators if accumulator.total is not None]
        if self.sums:
            self.left = w.alloca("i32")
            w.store(self.left, constant(BLOCK, "i32"))

    def count(self) -> None:
        w = self.w
        if self.sums:
            left = w.binary("sub", w.load(self.left, "i32"), 1)
            w.store(self.left, left)
            with w.when(w.binary("icmp eq", left, 0), rarely=True):
                w.store(self.left, constant(BLOCK, "i32"))
                for accumulator in self.sums:
                    accumulator.end_block()
