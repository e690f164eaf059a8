"""Loops over a var, one value or one vector at a time, and each thread's share of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._core.index import Expr, proves_divisible
from ...ir.kernel import Index
from ...ir.plan import product
from .indices import Lanes, is_at_least
from .point import Point
from .strategy import fitted
from .writer import Val, constant

Visit = Callable[[Point], None]
Span = tuple[Val, Val]  # A range of a loop's steps.

# With this many tasks, threads get shares that are even enough.
_ENOUGH_TASKS = 256


class Level(NamedTuple):
    var: Expr
    width: int = 1  # How many values a step covers.
    repeats: bool = False  # Running a point twice does no harm.
    tile: int = 0  # If not 0, a visit is to as many steps at once, and loops over them itself.

    @property
    def steps(self) -> Index:
        return (self.var.extent + self.width - 1) // self.width


def steps_of(loops: Sequence[Level]) -> Index:
    return product([loop.steps for loop in loops])


def nest(point: Point, loops: Sequence[Level], visit: Visit) -> None:
    """Visits every point of the loops, whose extents are known not to be zero."""
    if loops:
        run(point, loops[0], None, lambda inside: nest(inside, loops[1:], visit))
    else:
        visit(point)


def run(point: Point, loop: Level, span: Span | None, visit: Visit) -> None:
    """Visits the steps of `span`, which is not empty; by default, all."""
    w = point.w
    if loop.width > 1 and not loop.tile:
        _run_vectors(point, loop, span, visit)
        return
    start, stop = span or (constant(0), point.indices.first(loop.steps))
    with w.loop(start, stop, loop.tile or 1, runs=True) as value:
        inside = point.at(loop.var, value)
        if loop.tile:
            end = w.intrinsic("smin", w.binary("add", value, loop.tile), stop)
            inside.spans = {**point.spans, loop.var: (value, end)}
        visit(inside)


def values_in(tile: Point, loop: Level) -> tuple[Val, Val]:
    """Returns the range of the var's values that a tile covers."""
    w = tile.w
    start, stop = (w.binary("mul", end, loop.width) for end in tile.spans[loop.var])
    return start, w.intrinsic("smin", stop, tile.indices.first(loop.var.extent))


def _run_vectors(point: Point, loop: Level, span: Span | None, visit: Visit) -> None:
    w, first, (var, width, repeats, _) = point.w, point.indices.first, loop
    extent, whole = var.extent, Lanes(var, width)
    if span is None:
        start, stop = constant(0), first(loop.steps * width)
    else:
        start, stop = (w.binary("mul", end, width) for end in span)
    divides = proves_divisible(extent, width)
    if divides or (repeats and is_at_least(extent, width) and _wastes_little(extent, width)):
        with w.loop(start, stop, width, runs=True) as value:
            if not divides:
                # The last vector steps back to end at the end, so there is no tail to compile.
                value = w.intrinsic("smin", value, first(extent - width))
            visit(point.at(var, value, whole._replace(is_aligned=divides)))
        return

    covered = first(extent // width * width)
    if covered.ref != "0":
        with w.loop(start, w.intrinsic("smin", stop, covered) if span else covered, width) as value:
            visit(point.at(var, value, whole))
    if isinstance(extent, int):
        left = extent % width
        narrow = fitted(width, left)
        lanes = Lanes(var, narrow, left if left < narrow else None)
        if span is None:
            visit(point.at(var, w.pinned(covered), lanes))
        else:
            with w.when(w.binary("icmp sgt", stop, covered)):
                visit(point.at(var, w.pinned(covered), lanes))
        return
    narrow, end = min(width, w.cpu.lanes), first(extent)
    with w.loop(covered, w.intrinsic("smin", stop, end) if span else end, narrow) as value:
        remaining = w.convert("trunc", w.binary("sub", end, value), "i32")
        visit(point.at(var, value, Lanes(var, narrow, remaining)))


def _wastes_little(extent: Index, width: int) -> bool:
    if isinstance(extent, int):
        return 16 * (-extent % width) <= extent
    return is_at_least(extent, 16 * width)


def shared_loops(loops: Sequence[Level]) -> int:
    """Says how many of the leading loops are divided among threads."""
    tasks = 1
    for count, loop in enumerate(loops):
        if tasks >= _ENOUGH_TASKS:
            return count
        tasks *= loop.steps if isinstance(loop.steps, int) else 1
    return len(loops)


def share(point: Point, loops: Sequence[Level], part: Val, parts: Val, visit: Visit) -> None:
    """Visits one of `parts` consecutive shares of the loops' points."""
    w, first, shared = point.w, point.indices.first, shared_loops(loops)
    tasks = first(steps_of(loops[:shared]))
    begin = w.binary("udiv", w.binary("mul", tasks, part), parts)
    end = w.binary("udiv", w.binary("mul", tasks, w.binary("add", part, 1)), parts)

    def descend(outside: Point, level: int, passed: Val) -> None:
        """Writes one loop of the share.

        `passed` counts the steps of this loop that the loops outside have gone by.
        """
        if level == shared:
            nest(outside, loops[level:], visit)
            return
        below = steps_of(loops[level + 1 : shared])
        start, stop = begin, end
        if below != 1:
            start = w.binary("udiv", begin, first(below))
            stop = w.binary("udiv", w.binary("add", end, first(below - 1)), first(below))
        loop = loops[level]
        if level:
            start = w.intrinsic("smax", w.binary("sub", start, passed), constant(0))
            stop = w.intrinsic("smin", w.binary("sub", stop, passed), first(loop.steps))

        def inside(inner: Point) -> None:
            gone = passed
            if level + 1 < shared:
                taken = w.binary("add", passed, inner.named[loop.var.name])
                gone = w.binary("mul", taken, first(loops[level + 1].steps))
            descend(inner, level + 1, gone)

        run(outside, loop, (start, stop), inside)

    with w.when(w.binary("icmp ne", begin, end)):
        descend(point, 0, constant(0))
