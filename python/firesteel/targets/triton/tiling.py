"""Gathers a kernel's loops into the axes of a block: `x`, `y` and `x`, or `x` and the row `r`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._core.index import Expr, evaluate, stride, var
from ...ir.body import Body
from ...ir.collisions import commutes
from ...ir.kernel import Index, Instr, Kernel, is_total
from ...ir.plan import product
from ...ir.rows import dependencies
from .rewrites import with_half_open_ranges, with_shared_loads, without_exact_roundings
from .shortcuts import with_shortcuts
from .unpacking import with_unpacking_unrolled

# A shorter run of neighbouring elements is not worth laying threads along.
_SHORTEST_RUN = 8

# Loops, outermost first, that together step through neighbouring elements of a tensor.
Run = tuple[Expr, ...]


class Tiling(NamedTuple):
    kernel: Kernel  # Its loops are the axes.
    sizes: tuple[int, ...]  # The typical extent of each.
    vector: int  # How many elements a thread takes to make its accesses 16 bytes wide.
    contiguous_rows: bool  # Memory mostly runs along a row rather than across rows.
    ordered: bool  # Scatters take the points of a row one at a time.
    member: Expr | None = None  # The loop that totals sum over. Each program walks it.


def tile(kernel: Kernel, hints: Mapping[str, int], deterministic: bool) -> Tiling:
    kernel = with_unpacking_unrolled(kernel)
    scatters = [instr for instr in kernel.body if instr.op == "scatter"]
    any_order = all(commutes(i.attr.combine, i.dtype, deterministic) for i in scatters)
    ordered = not kernel.inner or not any_order
    outer, inner = kernel.outer, kernel.inner
    member = outer[-1] if any(map(is_total, kernel.body)) else None
    if member is not None:
        outer = outer[:-1]
    if scatters and not ordered and _needs_no_rows(kernel):
        outer, inner = kernel.loops, ()
    extents = {loop: max(evaluate(loop.extent, hints), 1) for loop in kernel.loops}
    runs = _runs(kernel, extents)
    across = [run for run, _ in runs.most_common() if set(run) <= set(outer)]
    if scatters:
        # Points keep their order, so that in the interpreter the last one wins.
        across = [run for run in across if set(run).isdisjoint(kernel.inner[:-1])]
    first = across[0] if across else ()
    second = next((run for run in across if set(run).isdisjoint(first)), ())
    if (second or _mostly_repeats_loads(kernel, first, extents)) and not inner and not scatters:
        groups = {"y": _ending_in(outer, second, without=first), "x": first}
    else:
        groups = {"x": _ending_in(outer, first)}

    mapping: dict[Expr, Index] = {}
    tiles = tuple([_join(name, loops, mapping) for name, loops in groups.items() if loops])
    row = (_join("r", inner, mapping),) if inner else ()
    body = Body()
    body.splice(kernel.body, mapping)
    tiled = with_half_open_ranges(Kernel(tiles, row, tuple(body.instrs), kernel.device))
    tiled = with_shortcuts(without_exact_roundings(with_shared_loads(tiled)))

    along = sum(size for run, size in runs.items() if _follows_row(run, inner, extents))
    streams = [i for i in kernel.accesses() if isinstance(i.attr.index, Expr)]
    narrowest = min([instr.dtype.itemsize for instr in streams], default=4)
    is_all_bytes = all(i.dtype.itemsize == 1 for i in streams if _is_large(i, kernel, extents))
    return Tiling(
        tiled,
        tuple([max(evaluate(axis.extent, hints), 1) for axis in tiled.loops]),
        min(16 // narrowest, 16 if is_all_bytes else 8),
        not outer or along > runs[first] or member is not None,
        ordered and bool(scatters),
        member,
    )


def _is_large(access: Instr, kernel: Kernel, extents: Mapping[Expr, int]) -> bool:
    """Whether it comes from memory. What is broadcast widely is read from the cache."""
    moving = [loop for loop in kernel.loops if stride(access.attr.index, loop) != 0]
    size = access.dtype.itemsize * math.prod(extents[loop] for loop in moving)
    return size * 8 >= math.prod(extents.values())


def _mostly_repeats_loads(kernel: Kernel, run: Run, extents: Mapping[Expr, int]) -> bool:
    """Whether it loads far more along the run from the cache than it moves, as for a mask.

    In a tile, several rows share those loads.
    """
    sizes: Counter[bool] = Counter()
    for instr in kernel.accesses() if run else ():
        if stride(instr.attr.index, run[-1]) != 0:
            sizes[_is_large(instr, kernel, extents)] += instr.dtype.itemsize
    return sizes[False] > 4 * sizes[True] > 0


def _needs_no_rows(kernel: Kernel) -> bool:
    """Whether each point stands alone, so that a long row can be spread over many programs."""
    return all(
        instr.op not in ("reduce", "scan")
        and (instr.op not in ("store", "check") or not loops.isdisjoint(kernel.inner))
        for instr, loops in zip(kernel.body, dependencies(kernel))
    )


def _runs(kernel: Kernel, extents: Mapping[Expr, int]) -> Counter[Run]:
    """Returns the runs of the large tensors, and how many bytes lie in each."""
    found: Counter[Run] = Counter()
    for instr in kernel.accesses():
        strides = {loop: stride(instr.attr.index, loop) for loop in kernel.loops}
        moving = [loop for loop, step in strides.items() if step != 0]
        size = instr.dtype.itemsize * math.prod(extents[loop] for loop in moving)
        if len(moving) < 2 or not _is_large(instr, kernel, extents):
            continue
        by_stride = {1 if strides[loop] == -1 else strides[loop]: loop for loop in moving}
        run: Run = ()
        while math.prod(extents[loop] for loop in run) < _SHORTEST_RUN:
            if (next_loop := by_stride.pop(product([loop.extent for loop in run]), None)) is None:
                break
            run = (next_loop, *run)
        if run:
            found[run] += size
    return found


def _follows_row(run: Run, inner: Run, extents: Mapping[Expr, int]) -> bool:
    """Whether threads run along a row.

    A row of a few short runs, such as a pooling window, is better left to one thread.
    """
    shared = [loop for loop in run if loop in inner]
    if not shared or run[-1] != inner[-1]:
        return False
    return len(shared) == len(inner) or math.prod(map(extents.__getitem__, shared)) >= _SHORTEST_RUN


def _ending_in(loops: Run, run: Run, without: Run = ()) -> Run:
    return (*[loop for loop in loops if loop not in run + without], *run)


def _join(name: str, loops: Sequence[Expr], mapping: dict[Expr, Index]) -> Expr:
    """Makes one axis for several loops, which `mapping` comes to express through it."""
    axis = var(name, product([loop.extent for loop in loops]))
    rest: Index = axis
    for loop in loops[:0:-1]:
        mapping[loop], rest = rest % loop.extent, rest // loop.extent
    mapping[loops[0]] = rest
    return axis
