"""A contraction's formulas as kernels that the extension's matmul calls, block by block.

Such a kernel runs over lines of adjacent points. It takes what `rust/src/matmul/formula.rs` gives,
and so holds no size of the contraction: layers of any width share it.
"""

import math
from typing import NamedTuple

import torch

from ..._core.index import Expr, stride, symbol, var, variables
from ...ir.body import Body, pruned
from ...ir.contraction import coordinates_of, over_elements
from ...ir.kernel import ACCESSES, Access, Index, Instr, Kernel
from ...ir.plan import View

# As in `formula.rs`.
_MOST_STREAMS = 12
# The extension cuts lines at multiples of this.
_LARGEST_UNIT = 16
_SMALLEST_UNIT = 8


class Stream(NamedTuple):
    """The elements of one buffer that a formula accesses."""

    buffer: str
    dtype: torch.dtype
    layout: tuple[Index, ...]  # Its offset, and its strides by batch, by line and along a line.


class LineKernel(NamedTuple):
    kernel: Kernel
    unit: int  # It takes the length of a line in these.
    streams: tuple[Stream, ...]

    @property
    def hints(self) -> dict[str, int]:
        """Typical arguments. With a line of one unit, a step is no longer, and leaves no tail."""
        pitches = {f"pitch{at}": 1024 for at in range(len(self.streams))}
        return {"lines": 48, "units": 1 if self.unit > 1 else _LARGEST_UNIT, **pitches}


def operand_kernel(formula: Kernel, lines: View) -> LineKernel | None:
    """Builds the kernel that writes a block of an operand, with no gaps, to a last argument."""
    found = _streams(formula, lines, "store")
    return found and _line_kernel(*found, lines, lines.buffer)


def epilogue_kernel(epilogue: Kernel, sums: View, place: str) -> LineKernel | None:
    """Builds the kernel for a block of finished sums, which lie in the buffer named `place`."""
    if not (found := _streams(epilogue, sums, "load")):
        return None
    kernel, streams = found
    for access, stream in streams.items():
        streams[access] = stream._replace(buffer=place) if stream.buffer == sums.buffer else stream
    return _line_kernel(kernel, streams, sums, None)


def _streams(kernel: Kernel, lines: View, op: str) -> tuple[Kernel, dict[Access, Stream]] | None:
    """Finds a kernel's streams. None unless each stands still along a line or moves with it."""
    if any(instr.op in ("index", "scalar", "bind") for instr in kernel.body):
        return None
    if (by_element := over_elements(kernel, lines, op)) is None:
        return None
    loops, streams = coordinates_of(lines), {}
    for instr in by_element.accesses():
        index = instr.attr.index
        found = [stride(index, loop) if isinstance(loop, Expr) else 0 for loop in loops]
        steps = [step for step in found if step is not None]
        if len(steps) < len(loops) or steps[-1] not in (0, 1):
            return None
        offset = index - sum(step * loop for step, loop in zip(steps, loops))
        if variables(offset):
            return None
        streams[instr.attr] = Stream(instr.attr.buffer, instr.dtype, (offset, *steps))
    return (by_element, streams) if len(streams) <= _MOST_STREAMS else None


def _line_kernel(
    kernel: Kernel, streams: dict[Access, Stream], lines: View, scratch: str | None
) -> LineKernel:
    length = lines.sizes[-1]
    unit = math.gcd(length, _LARGEST_UNIT) if isinstance(length, int) else 1
    unit = unit if unit >= _SMALLEST_UNIT else 1
    line, point = var("i0", symbol("lines", 1)), var("i1", unit * symbol("units", 1))
    numbers: dict[Stream, int] = {}
    body = Body()

    def emit(instr: Instr) -> int:
        if instr.op not in ACCESSES:
            return body.add(instr)
        stream = streams[instr.attr]
        if stream.buffer == scratch:
            return body.add(instr._replace(attr=Access("scratch", line * point.extent + point)))
        number = numbers.setdefault(stream, len(numbers))
        *_, down, along = stream.layout
        pitch = 0 if down == 0 else symbol(f"pitch{number}")
        return body.add(instr._replace(attr=Access(f"p{number}", line * pitch + point * along)))

    body.splice(pruned(kernel.body), emit=emit)
    general = Kernel((line, point), (), tuple(body.instrs), kernel.device)
    return LineKernel(general, unit, tuple(numbers))
