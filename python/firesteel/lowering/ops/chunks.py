"""The loop that keeps logits out of memory, and the sums of products in its body."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule

from ...ir.plan import Argument, Call, View
from ...runtime import chunks
from ..op import Family, Op

lowers = Family()

aten = torch.ops.aten


@lowers("higher_order::firesteel_in_chunks")
def in_chunks(
    op: Op, body: GraphModule, rows: int, cut: Sequence[View], shared: Sequence[object], sums: int
) -> tuple[View, ...]:
    results = [op.output(at) for at in range(len(op.example))]
    by_row, totals = results[: len(results) - sums], results[len(results) - sums :]
    for total in totals:
        op.copy(total, 0)
    args = op.draft.program_of(body), rows, [*cut, *by_row], [*shared, *totals]
    written = frozenset(result.buffer for result in results)
    origins = (op.node.name,)
    op.emit(Call(chunks.in_chunks, args, {}, None, "glue", "in_chunks", written, origins=origins))
    return tuple(results)


@lowers("addmm_.default")
def add_product(op: Op, total: View, left: View, right: View) -> View:
    target = aten.addmm_.default if total.dtype is left.dtype else chunks.add_product
    name, written = "aten.addmm_.default", frozenset({total.buffer})
    args: tuple[Argument, ...] = total, left, right
    kwargs = {}
    if total.dtype is not left.dtype and total.device.type == "cuda":
        # cuBLAS adds a product of a half type to a float32 matrix in one call.
        target, args, kwargs = aten.addmm.dtype_out, (*args, total.dtype), {"out": total}
    op.emit(Call(target, args, kwargs, None, "library", name, written, origins=(op.node.name,)))
    return total
