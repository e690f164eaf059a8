"""The size of a program: how much of each axis it takes, and with how many warps."""

import math
from typing import NamedTuple

from ..._core.index import variables
from ...ir.rows import split_rows
from .device import Gpu
from .tiling import Tiling

_WARP = 32
_MOST_WARPS = 16
# The 32-bit registers that a thread gives to the values it keeps between the sweeps of a row.
_REGISTERS_FOR_A_ROW = 32
_ROW_STEP = 2048


class BlockShape(NamedTuple):
    sizes: tuple[int, ...]  # A power of two for each axis.
    warps: int
    persistent: bool = False  # A whole row fits, and stays in registers from sweep to sweep.


def choose_block(tiling: Tiling, gpu: Gpu, any_row: bool = False) -> BlockShape:
    """Picks a kernel's block.

    `any_row` asks for a block that is right however long a symbolic row turns out to be.
    """
    kernel = tiling.kernel
    if not kernel.loops:
        return BlockShape((), 1)
    if not kernel.inner:
        return _tile(tiling) if len(kernel.outer) == 2 else _strip(tiling, gpu)
    may_persist = isinstance(kernel.inner[0].extent, int) or not any_row
    if tiling.member is not None:
        return _with_rows(tiling, 1, _limit(tiling, -1), may_persist=True, per_thread=8)
    if tiling.ordered:
        return _with_rows(tiling, _WARP, 1, may_persist=False, per_thread=1)
    if tiling.contiguous_rows:
        return _along_rows(tiling, gpu, may_persist)
    return _across_rows(tiling, gpu, may_persist)


def neighbours(tiling: Tiling, block: BlockShape) -> list[BlockShape]:
    """Lists other blocks worth timing. They are right wherever `block` is."""
    found = [block._replace(warps=warps) for warps in (block.warps // 2, block.warps * 2)]
    for at in range(len(block.sizes)):
        if at == len(tiling.kernel.outer) and (block.persistent or tiling.ordered):
            continue
        for size in (block.sizes[at] // 2, block.sizes[at] * 2, block.sizes[at] * 4):
            if 1 <= size <= _limit(tiling, at):
                sizes = (*block.sizes[:at], size, *block.sizes[at + 1 :])
                warps = block.warps * size // block.sizes[at]
                found += [block._replace(sizes=sizes), BlockShape(sizes, warps, block.persistent)]
    return [
        other
        for other in dict.fromkeys(found)
        if 1 <= other.warps <= _MOST_WARPS
        and 1 <= math.prod(other.sizes) / (_WARP * other.warps) <= 32
    ]


def _round_up(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def _round_down(size: int) -> int:
    return 1 << max(size, 1).bit_length() - 1


def _clamp(size: int, low: int, high: int) -> int:
    return max(low, min(size, high))


def _limit(tiling: Tiling, at: int) -> int:
    """Returns the largest useful size along an axis. A symbolic one may well outgrow its hint."""
    size = _round_up(tiling.sizes[at])
    return size if isinstance(tiling.kernel.loops[at].extent, int) else max(size, 4 * _WARP)


def _warps(elements: int, per_thread: int, most: int = _MOST_WARPS) -> int:
    return _clamp(elements // (_WARP * per_thread), 1, most)


def _strip(tiling: Tiling, gpu: Gpu) -> BlockShape:
    """Picks a block that keeps two vectors a thread in flight, if that still fills the GPU."""
    smallest = _WARP * tiling.vector
    if not isinstance(tiling.kernel.outer[0].extent, int):
        smallest *= 4
    share = _round_down(tiling.sizes[0] // (2 * gpu.multiprocessors))
    size = _clamp(share, smallest, min(1024, 8 * _WARP * tiling.vector))
    if isinstance(tiling.kernel.outer[0].extent, int):
        size = min(size, _limit(tiling, 0))
    return BlockShape((size,), _warps(size, tiling.vector, most=4))


def _tile(tiling: Tiling) -> BlockShape:
    """Picks a block whose sides span a cache line.

    What a short side cannot use goes to the other.
    """
    side = max(8 * tiling.vector, 32)
    x = min(side, _limit(tiling, 1))
    y = min(side * side // x, _limit(tiling, 0))
    x = min(side * side // y, _limit(tiling, 1))
    return BlockShape((y, x), _warps(x * y, 2 * tiling.vector))


def _along_rows(tiling: Tiling, gpu: Gpu, may_persist: bool) -> BlockShape:
    kernel = tiling.kernel
    longest = _ROW_STEP
    if len(split_rows(kernel).sweeps) > 1:
        kept = sum(
            max(instr.dtype.itemsize // 4, 1)
            for instr in kernel.body
            if instr.op == "load" and kernel.inner[0] in variables(instr.attr.index)
        )
        longest = max(
            longest, _MOST_WARPS * _WARP * _round_down(_REGISTERS_FOR_A_ROW // (kept or 1))
        )
    length = _limit(tiling, -1)
    step = length if may_persist and length <= longest else min(length, _ROW_STEP)
    rows = tiling.sizes[0] if kernel.outer else 1
    if rows < gpu.multiprocessors and step < length:
        step = min(length, 2 * _ROW_STEP)  # Few programs: each needs more loads in flight.
    filling = _round_down(rows // (2 * gpu.multiprocessors))
    together = _clamp(filling, _WARP * tiling.vector // step, 1024 // step) or 1
    # Each thread pays for each reduction's shuffles, which outweigh the work on one 16-bit vector.
    is_full = step >= 1024 and rows >= 2 * gpu.multiprocessors
    per_thread = max(8, 2 * tiling.vector) if is_full else 8
    block = _with_rows(tiling, together, step, may_persist, per_thread)
    return _without_idle_lanes(tiling, block) if block.persistent and is_full else block


def _without_idle_lanes(tiling: Tiling, block: BlockShape) -> BlockShape:
    """Takes fewer warps if a row, such as one of 768, then gives each thread whole vectors."""
    length = tiling.kernel.inner[0].extent
    if not isinstance(length, int) or length % (_WARP * tiling.vector):
        return block
    warps = math.gcd(block.warps, length // (_WARP * tiling.vector))
    return block._replace(warps=warps) if length <= warps * _WARP * _REGISTERS_FOR_A_ROW else block


def _across_rows(tiling: Tiling, gpu: Gpu, may_persist: bool) -> BlockShape:
    rows, length = tiling.sizes
    if length <= 16 and isinstance(tiling.kernel.inner[0].extent, int):
        # A window: each thread walks its own, and none waits for another.
        strip = _strip(tiling, gpu)
        return BlockShape((strip.sizes[0], 1), strip.warps)
    # From one 32-byte sector of a cache line up to two whole lines.
    filling = _round_down(rows // (2 * gpu.multiprocessors))
    together = min(_clamp(filling, 2 * tiling.vector, 16 * tiling.vector), _limit(tiling, 0))
    step = min(_ROW_STEP // together, _limit(tiling, 1))
    return _with_rows(tiling, together, step, may_persist, per_thread=8)


def _with_rows(
    tiling: Tiling, rows: int, step: int, may_persist: bool, per_thread: int
) -> BlockShape:
    sizes = (min(rows, _limit(tiling, 0)), step) if tiling.kernel.outer else (step,)
    persistent = may_persist and tiling.sizes[-1] <= step
    return BlockShape(sizes, _warps(math.prod(sizes), per_thread), persistent)
