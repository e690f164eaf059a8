"""Asking for memory ahead of its use, where the hardware would not guess it."""

from ...ir.kernel import Index, Instr
from .indices import terms_of
from .memory import in_memory
from .point import Point
from .writer import SIZES

_LINE = 64  # The bytes of a cache line.


def prefetch(point: Point, access: Instr, ahead: Index, count: int) -> None:
    """Fetches `count` elements, from `ahead` past the access's own. No address can fault."""
    w, element = point.w, in_memory(access.dtype)
    base, terms = point.named[access.attr.buffer], terms_of(access.attr.index + ahead)
    start = point.indices.pointer(base, element, terms)
    call = w.declare("llvm.prefetch.p0", "void", ["ptr", "i32", "i32", "i32"])
    for byte in range(0, count * SIZES[element], _LINE):
        # To read, into the second cache, as data.
        w.line(f"  {call}({w.offset(start, 'i8', byte)}, i32 0, i32 2, i32 1)")
