"""Gathers a kernel's loops into the axes of a block: `x`, `y` and `x`, or `x` and the row `r`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core.index import Expr, evaluate, stride, var
from ...ir.body import Body
from ...ir.kernel import Index, Instr, Kernel
from ...ir.plan import product
from ...ir.rows import dependencies

_ATOMIC_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
# A shorter run of neighbouring elements is not worth laying threads along.
_SHORTEST_RUN = 8


class Tiling(NamedTuple):
    kernel: Kernel  # Its loops are the axes.
    sizes: tuple[int, ...]  # The typical extent of each.
    vector: int  # How many elements a thread takes to make its accesses 16 bytes wide.
    contiguous_rows: bool  # Memory mostly runs along a row rather than across rows.
    ordered: bool  # Scatters take the points of a row one at a time.


def tile(kernel: Kernel, hints: Mapping[str, int], deterministic: bool) -> Tiling:
    scatters = [instr for instr in kernel.body if instr.op == "scatter"]
    ordered = not kernel.inner or not all(_commutes(instr, deterministic) for instr in scatters)
    runs = _runs(kernel, hints)
    outer, inner = list(kernel.outer), list(kernel.inner)
    if inner and scatters and not ordered and _needs_no_rows(kernel):
        outer, inner = outer + inner, []
    ranked = [loop for loop, _ in runs.most_common() if loop in outer]
    # With a scatter the order is kept, so that in the interpreter the last point wins.
    ranked = [loop for loop in ranked if not scatters or loop not in kernel.inner[:-1]]
    ranked = ranked[: 1 if inner or scatters else 2]
    rest = [loop for loop in outer if loop not in ranked]
    groups = {"y": [*rest, ranked[1]], "x": ranked[:1]} if ranked[1:] else {"x": rest + ranked}

    mapping: dict[Expr, Index] = {}
    tiles = tuple([_join(name, loops, mapping) for name, loops in groups.items() if loops])
    row = (_join("r", inner, mapping),) if inner else ()
    body = Body()
    body.splice(kernel.body, mapping)
    tiled = Kernel(tiles, row, tuple(body.instrs), kernel.device)

    along = runs[inner[-1]] if inner else 0
    if len(inner) > 1 and evaluate(inner[-1].extent, hints) < _SHORTEST_RUN:
        along = 0
    streams = [i for i in kernel.accesses() if isinstance(i.attr.index, Expr)]
    narrowest = min([instr.dtype.itemsize for instr in streams], default=4)
    return Tiling(
        tiled,
        tuple([max(evaluate(axis.extent, hints), 1) for axis in tiled.loops]),
        min(16 // narrowest, 8),
        not outer or along > max(runs[loop] for loop in outer),
        ordered and bool(scatters),
    )


def _commutes(scatter: Instr, deterministic: bool) -> bool:
    """Whether colliding points may arrive in any order, as they do in eager's CUDA kernels."""
    combine = scatter.attr.combine
    if combine is None:
        return not deterministic
    if combine == "mul" or scatter.dtype not in _ATOMIC_TYPES:
        return False
    return not (deterministic and scatter.dtype.is_floating_point)


def _needs_no_rows(kernel: Kernel) -> bool:
    """Whether each point stands alone, so that a long row can be spread over many programs."""
    return all(
        instr.op not in ("reduce", "scan")
        and (instr.op not in ("store", "check") or not loops.isdisjoint(kernel.inner))
        for instr, loops in zip(kernel.body, dependencies(kernel))
    )


def _runs(kernel: Kernel, hints: Mapping[str, int]) -> Counter[Expr]:
    """For each loop, the bytes of the large tensors whose elements are neighbours along it."""
    extents = {loop: max(evaluate(loop.extent, hints), 1) for loop in kernel.loops}
    found: Counter[Expr] = Counter()
    for instr in kernel.accesses():
        strides = {loop: stride(instr.attr.index, loop) for loop in kernel.loops}
        moving = [loop for loop, step in strides.items() if step != 0]
        if len(moving) > 1:
            size = instr.dtype.itemsize * math.prod(extents[loop] for loop in moving)
            found.update({loop: size for loop in moving if strides[loop] in (1, -1)})
    # What is broadcast that widely is read from the cache.
    total = math.prod(extents.values())
    return Counter({loop: size for loop, size in found.items() if size * 8 >= total})


def _join(name: str, loops: Sequence[Expr], mapping: dict[Expr, Index]) -> Expr:
    """One axis for several loops, which `mapping` comes to express through it."""
    axis = var(name, product([loop.extent for loop in loops]))
    rest: Index = axis
    for loop in loops[:0:-1]:
        mapping[loop], rest = rest % loop.extent, rest // loop.extent
    mapping[loops[0]] = rest
    return axis
