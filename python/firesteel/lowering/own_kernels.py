"""Calls of the kernels that a target has built ahead of time."""

from collections.abc import Sequence

from .._compat.ops.operators import operator_name
from ..ir.kernel import Index
from ..ir.plan import Call, View
from ..runtime.program import CompiledKernel
from .op import Op


def launch(
    op: Op,
    kernel: CompiledKernel,
    results: Sequence[View],
    operands: Sequence[View],
    numbers: Sequence[Index],
) -> None:
    """Gives it the whole buffers of the results and the operands, and then the numbers."""
    args = *[op.draft.buffers[x.buffer].view() for x in (*results, *operands)], *numbers
    written, name = frozenset(x.buffer for x in results), operator_name(op.target)
    op.emit(Call(kernel, args, {}, None, "library", name, written, True, (op.node.name,)))
