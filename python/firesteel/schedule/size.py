"""How large a kernel may grow. Past this, the time to compile it grows faster than it does."""

from collections.abc import Iterable

from ..ir.kernel import Instr
from ..ir.ops import OPS

LARGEST_KERNEL = 512


def size_of(instrs: Iterable[Instr]) -> int:
    """In simple instructions: an exponential counts as many, and a constant as none."""
    return sum([OPS[i.op].cost if i.op in OPS else i.op != "const" for i in instrs])
