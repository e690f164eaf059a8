"""Finds the rows whose odd ends are worth a step of their own.

Triton loads a vector only under a mask that is the same all along it, and from an aligned address.
"""

from typing import NamedTuple

from ..._core.index import Expr, proves_divisible, proves_le, stride, variables
from ...ir.kernel import ACCESSES, Index, Kernel
from .blocks import BlockShape
from .tiling import Tiling

# A shorter strip is over before a second copy of its code would have paid for itself.
_SHORTEST_STRIP = 1 << 20


class Peeling(NamedTuple):
    whole: int  # How many elements of a row lie in steps that need no mask.
    # Where each row starts, if that is not on a vector. The steps then start at the next one.
    start: Index | None


def peeling_of(
    tiling: Tiling, kernel: Kernel, block: BlockShape, sweep: list[int]
) -> Peeling | None:
    """Finds how to peel one sweep along a row, given its instructions."""
    (row,), step, vector = kernel.inner, block.sizes[-1], tiling.vector
    instrs = [kernel.body[at] for at in sweep]
    if not isinstance(row.extent, int) or row.extent % vector == 0 or row.extent < 4 * step:
        return None
    if not tiling.contiguous_rows or any(instr.op in ("scan", "scatter") for instr in instrs):
        return None
    indices = [instr.attr.index for instr in instrs if instr.op in ACCESSES]
    starts = {index - row for index in indices if stride(index, row) == 1}
    start = starts.pop() if len(starts) == 1 else 0
    if block.sizes[:-1] == (1,) and _is_ragged(start, kernel, vector):
        return Peeling((row.extent - vector + 1) // step * step, start)
    return Peeling(row.extent // step * step, None)


def _is_ragged(start: Index, kernel: Kernel, vector: int) -> bool:
    is_plain = variables(start) <= set(kernel.outer) and proves_le(0, start)
    return isinstance(start, Expr) and is_plain and not proves_divisible(start, vector)


def whole_programs(tiling: Tiling, block: BlockShape) -> int | None:
    """Counts the programs that need no mask, in a long strip that ends within a vector."""
    kernel = tiling.kernel
    if (
        len(kernel.loops) != 1
        or kernel.inner
        or not isinstance(length := kernel.outer[0].extent, int)
    ):
        return None
    return (
        length // block.sizes[0] if length % tiling.vector and length >= _SHORTEST_STRIP else None
    )
