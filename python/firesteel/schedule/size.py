"""How large a kernel may grow. Past this, the time to compile it grows faster than it does."""

from collections.abc import Iterable, Sequence

from .._core.index import node_count
from ..ir.kernel import Index, Instr
from ..ir.ops import OPS

LARGEST_KERNEL = 512
_LARGEST_INDEX = 160
# On a GPU each of these is a long function, inlined for every element that a thread takes.
_LONG_FUNCTIONS = frozenset(
    {"sin", "cos", "tan", "lgamma", "pow", "rem", "asinh", "acosh", "atanh"}
)
_MOST_LONG_FUNCTIONS = 8


def size_of(instrs: Iterable[Instr]) -> int:
    """Counts simple instructions: an exponential counts as many, and a constant as none."""
    return sum([OPS[i.op].cost if i.op in OPS else i.op != "const" for i in instrs])


def is_too_large(instrs: Sequence[Instr]) -> bool:
    """Whether these are too many for one kernel."""
    functions = sum([i.op in _LONG_FUNCTIONS and i.dtype.is_floating_point for i in instrs])
    return functions > _MOST_LONG_FUNCTIONS or size_of(instrs) > LARGEST_KERNEL


def is_small(index: Index) -> bool:
    """Whether it may become part of another index. Down a chain of ops, indices multiply."""
    return node_count(index) <= _LARGEST_INDEX
