"""A contraction's formulas as kernels that the extension's matmul calls, block by block.

Such a kernel runs over lines of adjacent points. It takes what `rust/src/matmul/formula.rs` gives,
and so holds no size of the contraction: layers of any width share it.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from ..._core.index import Expr, dot, proves_divisible, stride, substitute, symbol, var, variables
from ...ir.body import Body, pruned
from ...ir.contraction import coordinates_of, over_elements
from ...ir.kernel import ACCESSES, Access, Index, Instr, Kernel
from ...ir.plan import View

# As in `formula.rs`.
_MOST_STREAMS = 12
# The extension cuts lines at multiples of this.
_LARGEST_UNIT = 16
_SMALLEST_UNIT = 8
# And the terms of a sum also at multiples of these.
_GROUPS = (32, 64, 128)


class Stream(NamedTuple):
    """The elements of one buffer that a formula accesses."""

    buffer: str
    dtype: torch.dtype
    layout: tuple[Index, ...]  # Its offset, and its strides by batch, by line and by unit.


class LineKernel(NamedTuple):
    kernel: Kernel
    unit: int  # It takes the length of a line in these.
    streams: tuple[Stream, ...]

    @property
    def hints(self) -> dict[str, int]:
        """Typical arguments. With a line of one unit, a step is no longer, and leaves no tail."""
        pitches = {f"pitch{at}": 1024 for at in range(len(self.streams))}
        return {"lines": 48, "units": 1 if self.unit > 1 else _LARGEST_UNIT, **pitches}


def operand_kernel(formula: Kernel, lines: View, has_groups: bool) -> LineKernel | None:
    """Builds the kernel that writes a block of an operand, with no gaps, to a last argument.

    With `has_groups`, a scale may serve a group of neighbouring points.
    """
    length, kernel = lines.sizes[-1], _over_lines(formula, lines, "store")
    groups = [size for size in _GROUPS if has_groups and proves_divisible(length, size)]
    for unit in (_unit(length), *groups):
        if kernel and (streams := _streams(kernel, lines, unit)):
            return _line_kernel(kernel, streams, unit, lines.buffer)
    return None


def epilogue_kernel(
    epilogue: Kernel, sums: View, free: Collection[str]
) -> tuple[LineKernel | None, View] | None:
    """Builds the kernel for a block of finished sums, and says where they are to lie.

    That is where it stores to one of the `free` buffers, if it can be. A copy then needs no kernel.
    """
    kernel, unit = _over_lines(epilogue, sums, "load"), _unit(sums.sizes[-1])
    if not kernel or not (streams := _streams(kernel, sums, unit)):
        return None
    stores = (streams[instr.attr] for instr in kernel.accesses() if instr.attr.buffer in free)
    place = next((x for x in stores if x.dtype is sums.dtype and x.layout[-1] == unit), None)
    if place is not None:
        streams = {at: place if x.buffer == sums.buffer else x for at, x in streams.items()}
        offset, *strides, _ = place.layout
        sums = View(place.buffer, sums.dtype, sums.device, sums.sizes, (*strides, 1), offset)
        if [instr.op for instr in kernel.body] == ["load", "store"]:
            return None, sums
    return _line_kernel(kernel, streams, unit, None), sums


def _unit(length: Index) -> int:
    unit = math.gcd(length, _LARGEST_UNIT) if isinstance(length, int) else 1
    return unit if unit >= _SMALLEST_UNIT else 1


def _over_lines(kernel: Kernel, lines: View, op: str) -> Kernel | None:
    needs_positions = any(instr.op in ("index", "scalar", "bind") for instr in kernel.body)
    return None if needs_positions else over_elements(kernel, lines, op)


def _streams(kernel: Kernel, lines: View, unit: int) -> dict[Access, Stream] | None:
    """Finds a kernel's streams. None unless each stays, or moves by the point or by the unit."""
    *outer, along = coordinates_of(lines)
    units, within = var("u", lines.sizes[-1] // unit), var("w", unit)
    cut = {along: unit * units + within} if isinstance(along, Expr) else {}
    streams = {}
    for instr in kernel.accesses():
        index = substitute(instr.attr.index, cut)
        loops = [*outer, units, within]
        found = [stride(index, loop) if isinstance(loop, Expr) else 0 for loop in loops]
        steps = [step for step in found if step is not None]
        if len(steps) < len(loops) or variables(offset := index - dot(loops, steps)):
            return None
        *leading, by_unit, by_point = steps
        if unit == 1:
            by_point = by_unit
        elif lines.sizes[-1] == unit:
            by_unit = by_point * unit
        if (by_unit, by_point) not in ((0, 0), (1, 0), (unit, 1)):
            return None
        streams[instr.attr] = Stream(instr.attr.buffer, instr.dtype, (offset, *leading, by_unit))
    return streams if len(streams) <= _MOST_STREAMS else None


def _line_kernel(
    kernel: Kernel, streams: dict[Access, Stream], unit: int, scratch: str | None
) -> LineKernel:
    line, count = var("i0", symbol("lines", 1)), symbol("units", 1)
    along: dict[Index, Index]  # For each stride by unit, how a stream moves along a line.
    if unit > 1 and any(stream.layout[-1] == 1 for stream in streams.values()):
        loops = [line, group := var("i1", count), within := var("i2", unit)]
        along = {0: 0, 1: group, unit: unit * group + within}
    else:
        loops = [line, point := var("i1", unit * count)]
        along = {0: 0, unit: point}
    numbers: dict[Stream, int] = {}
    body = Body()

    def emit(instr: Instr) -> int:
        if instr.op not in ACCESSES:
            return body.add(instr)
        stream = streams[instr.attr]
        if stream.buffer == scratch:
            place = Access("scratch", line * unit * count + along[unit])
            return body.add(instr._replace(attr=place))
        number = numbers.setdefault(stream, len(numbers))
        *_, down, by_unit = stream.layout
        pitch = 0 if down == 0 else symbol(f"pitch{number}")
        return body.add(instr._replace(attr=Access(f"p{number}", line * pitch + along[by_unit])))

    body.splice(pruned(kernel.body), emit=emit)
    general = Kernel(tuple(loops), (), tuple(body.instrs), kernel.device)
    return LineKernel(general, unit, tuple(numbers))
