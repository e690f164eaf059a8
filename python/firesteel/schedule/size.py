"""How large a kernel may grow. Past this, the time to compile it grows faster than it does."""

from collections.abc import Iterable

from .._core.index import node_count
from ..ir.kernel import Index, Instr
from ..ir.ops import OPS

LARGEST_KERNEL = 512
_LARGEST_INDEX = 160


def size_of(instrs: Iterable[Instr]) -> int:
    """In simple instructions: an exponential counts as many, and a constant as none."""
    return sum([OPS[i.op].cost if i.op in OPS else i.op != "const" for i in instrs])


def is_small(index: Index) -> bool:
    """Whether it may become part of another index. Down a chain of ops, indices multiply."""
    return node_count(index) <= _LARGEST_INDEX
