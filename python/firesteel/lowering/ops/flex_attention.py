"""`flex_attention` as fused kernels. What they do not cover runs torch's dense form."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from ..._compat.ops.operators import operator_name
from ..._core.index import proves_le, symbols
from ...ir.attention import GRADIENT, MASK, POSITIONS, RESULT, SCORE, Attention
from ...ir.kernel import Kernel
from ...ir.plan import Argument, Call, View, leaves
from ...ir.rename import rename_buffers
from ..contractions import widened
from ..draft import Decline
from ..formula import formula_of
from ..op import Family, Op

lowers = Family()

_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDEST_HEAD = 256
_SMALLEST_TILE = 16
_POSITIONS = dict.fromkeys(POSITIONS, torch.int32)


class _Blocks(NamedTuple):
    """A `BlockMask`, as the graph spells it."""

    by_row: dict[str, View]
    by_column: dict[str, View]
    size: tuple[int, int]
    mask_mod: GraphModule


@lowers("higher_order::flex_attention")
def forward(
    op: Op,
    query: View,
    key: View,
    value: View,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Argument,
    score_captured: Sequence[Argument] = (),
    mask_captured: Sequence[Argument] = (),
) -> tuple[View, ...]:
    blocks = _covered(op, query, key, value, block_mask, scale)
    score, mask = _score_and_mask(op, score_mod, blocks, score_captured, mask_captured, 7)
    results = {name: op.output(at) for at, name in enumerate(("out", "lse", "peak"))}
    if not all(x.strides[-1] == 1 or x.sizes[-1] == 1 for x in (results["lse"], results["peak"])):
        raise Decline
    if not op.runs_on.attends(query.dtype, is_backward=False):
        query, key, value = (widened(op, x) for x in (query, key, value))
    if results["out"].dtype is not query.dtype or results["out"].strides[-1] != 1:
        results["out"] = op.temporary(results["out"].sizes, query.dtype)
    read = {"query": query, "key": key, "value": value, **blocks.by_row}
    launch(op, Attention("forward", (), (), scale, blocks.size, score, mask, None), read, results)
    if results["out"] != op.output(0):
        op.copy(op.output(0), results["out"])
    return op.output(0), op.output(1), op.output(2)


@lowers("higher_order::flex_attention_backward")
def backward(
    op: Op,
    query: View,
    key: View,
    value: View,
    out: View,
    lse: View,
    grad_out: View | None,
    grad_lse: View | None,
    score_mod: GraphModule,
    joint: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Argument,
    score_captured: Sequence[Argument] = (),
    mask_captured: Sequence[Argument] = (),
) -> tuple[Argument, ...]:
    blocks = _covered(op, query, key, value, block_mask, scale)
    captured_gradients = list(leaves(joint.graph.output_node().args))[1 + len(POSITIONS) :]
    if grad_out is None or not blocks.by_column or any(g is not None for g in captured_gradients):
        raise Decline
    score, mask = _score_and_mask(op, score_mod, blocks, score_captured, mask_captured, 12)
    scalars = {SCORE: torch.float32, **_POSITIONS, GRADIENT: torch.float32}
    gradient = formula_of(op, joint, scalars, score_captured, _examples(op, 12), torch.float32)

    delta = op.temporary(lse.sizes, torch.float32)
    loop = op.loop(out.sizes, inner=[3])
    total = loop.sum(loop.read(out) * loop.read(grad_out))
    if grad_lse is not None:
        total = total - loop.read_along(grad_lse, 0, 1, 2) / math.log(2)
    loop.store(delta, total)

    shared = Attention("query", (), (), scale, blocks.size, score, mask, gradient)
    read = {"query": query, "key": key, "value": value}
    read |= {"grad_out": grad_out, "lse": lse, "delta": delta}
    launch(op, shared, read | blocks.by_row, {"grad_query": op.output(0)})
    results = {"grad_key": op.output(1), "grad_value": op.output(2)}
    launch(op, replace(shared, part="key"), read | blocks.by_column, results)
    return op.output(0), op.output(1), op.output(2), (None,) * len(score_captured)


def _covered(
    op: Op, query: View, key: View, value: View, block_mask: Sequence[Any], scale: float
) -> _Blocks:
    tensors, size = (query, key, value), (block_mask[-3], block_mask[-2])
    if not all(isinstance(x, View) and x.dtype is query.dtype for x in tensors) or op.node.kwargs:
        raise Decline
    is_backward = op.target is not torch.ops.higher_order.flex_attention
    has_kernel = op.draft.targets(query.device).attends(torch.float32, is_backward)
    if not has_kernel or query.dtype not in _TYPES or not isinstance(scale, int | float):
        raise Decline
    if not all(type(n) is int for x in tensors for n in (x.sizes[1], x.sizes[3], *size)):
        raise Decline
    if not all(proves_le(1, n) for x in tensors for n in x.sizes):
        raise Decline
    if any(n % _SMALLEST_TILE for n in size) or not all(
        proves_le(x.sizes[3], _WIDEST_HEAD) for x in (query, value)
    ):
        raise Decline
    if key.sizes[:3] != value.sizes[:3] or key.sizes[0] not in (1, query.sizes[0]):
        raise Decline
    if key.sizes[3] != query.sizes[3] or query.sizes[1] % key.sizes[1] != 0:
        raise Decline
    names = ("some_counts", "some_blocks", "full_counts", "full_blocks")
    by_row, by_column = (
        {name: x for name, x in zip(names, block_mask[start:]) if x is not None} for start in (2, 6)
    )
    for name, x in (*by_row.items(), *by_column.items()):
        rank = 3 if name.endswith("counts") else 4
        if not isinstance(x, View) or x.device != query.device or x.rank != rank:
            raise Decline
        if x.dtype is not torch.int32 or 0 in x.sizes:
            raise Decline
    return _Blocks(by_row, by_column, size, block_mask[-1])


def _examples(op: Op, position: int) -> list[object]:
    given = op.node.args[position] if position < len(op.node.args) else ()
    return list(map_arg(given, lambda node: node.meta["val"]))  # type: ignore[arg-type]


def _score_and_mask(
    op: Op,
    score_mod: GraphModule,
    blocks: _Blocks,
    score_captured: Sequence[Argument],
    mask_captured: Sequence[Argument],
    position: int,
) -> tuple[Kernel, Kernel]:
    """Lowers the two formulas. `position` is that of `score_captured` in the node's arguments."""
    scalars = {SCORE: torch.float32, **_POSITIONS}
    for_score, for_mask = _examples(op, position), _examples(op, position + 1)
    return (
        formula_of(op, score_mod, scalars, score_captured, for_score, torch.float32),
        formula_of(op, blocks.mask_mod, _POSITIONS, mask_captured, for_mask, torch.bool),
    )


def launch(op: Op, attention: Attention, read: dict[str, View], results: dict[str, View]) -> None:
    """Fills in the tensors and the sizes, under names that are the same in every layer."""
    formulas = {
        name: formula
        for name in ("score", "mask", "score_gradient")
        if (formula := getattr(attention, name)) is not None
    }
    accessed = [instr.attr.buffer for f in formulas.values() for instr in f.accesses()]
    own = (SCORE, GRADIENT, MASK, RESULT, *POSITIONS)
    captured = [name for name in dict.fromkeys(accessed) if name not in own]
    names = {name: f"captured{at}" for at, name in enumerate(captured)}
    given = read | results | {names[n]: op.draft.buffers[n].view() for n in captured}
    indices = [n for x in given.values() for n in (*x.sizes, *x.strides)]
    indices += [index for formula in formulas.values() for index in formula.indices()]
    sizes = tuple(sorted({s for index in indices for s in symbols(index)}, key=str))
    renamed: dict[str, Any] = {name: rename_buffers(f, names) for name, f in formulas.items()}
    tensors = tuple([replace(x, buffer=name, offset=0) for name, x in given.items()])
    target = replace(attention, tensors=tensors, sizes=sizes, **renamed)
    written = frozenset(x.buffer for x in results.values())
    args, name = (*given.values(), *sizes), operator_name(op.target)
    op.emit(Call(target, args, {}, None, "library", name, written, origins=(op.node.name,)))
