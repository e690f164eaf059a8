"""Attention that was written by hand: a target's own kernels, or else the CPU's flash kernel."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...ir.attention import GRADIENT, MASK, RESULT, SCORE, Attention
from ...ir.body import Body, pruned
from ...ir.kernel import Access, Instr, Kernel
from ...ir.plan import Argument, View
from ...ir.value import Value, where
from ...runtime.attention import attend, attend_backward
from ..op import Family, Op
from ..shapes import require_broadcast, require_sizes
from .flex_attention import launch

lowers = Family()

_LARGEST_TILE = (128, 128)


class _Operands(NamedTuple):
    query: View
    key: View
    value: View
    mask: View | None
    scale: float
    fill: float
    fills_on: bool
    scaled: torch.dtype
    masked: torch.dtype


@lowers("firesteel::attention")
def attention(op: Op, *args: Any) -> Argument:
    given = _Operands(*args)
    if not op.runs_on.attends(given.query.dtype, is_backward=True):
        return op.call("library", attend, *given[:-2])
    results = {name: op.output(at) for at, name in enumerate(("out", "peak", "factor"))}
    launch(op, _described(given), _tensors(op, given), results)
    return tuple(results.values())


@lowers("firesteel::attention_backward")
def attention_backward(
    op: Op, grad: View, result: View, peak: View, factor: View, *args: Any
) -> Argument:
    given = _Operands(*args)
    if not op.runs_on.attends(given.query.dtype, is_backward=True):
        return op.call("library", attend_backward, grad, result, peak, *given[:-2])
    require_sizes(op, grad.sizes, result.sizes)
    delta = op.temporary(peak.sizes, torch.float32)
    loop = op.loop(result.sizes, inner=[3])
    upstream = loop.read(grad)
    # In eager, an infinite gradient makes its whole row NaN.
    loop.store(delta, loop.sum(loop.read(result) * upstream + upstream * 0))
    read = _tensors(op, given)
    read |= {"grad_out": grad, "peak": peak, "factor": factor, "delta": delta}
    shared = replace(_described(given), score_gradient=_formula(given, GRADIENT))
    launch(op, replace(shared, part="query"), read, {"grad_query": op.output(0)})
    results = {"grad_key": op.output(1), "grad_value": op.output(2)}
    launch(op, replace(shared, part="key"), read, results)
    return op.output(0), op.output(1), op.output(2)


def _described(given: _Operands) -> Attention:
    return Attention("forward", (), (), 1.0, _LARGEST_TILE, _formula(given, SCORE), None, None)


def _tensors(op: Op, given: _Operands) -> dict[str, View]:
    query, key, value, mask = given[:4]
    require_sizes(op, key.sizes, (*query.sizes[:2], value.sizes[2], query.sizes[3]))
    require_sizes(op, value.sizes[:2], query.sizes[:2])
    tensors = {"query": query, "key": key, "value": value}
    if mask is not None:
        sizes = (*query.sizes[:3], key.sizes[2])
        require_broadcast(op, mask.sizes, sizes)
        strides = [0 if size == 1 else step for size, step in zip(mask.sizes, mask.strides)]
        tensors[MASK] = mask.restrided(sizes, strides)
    return tensors


def _formula(given: _Operands, argument: str) -> Kernel:
    """Writes a score, rounded where eager's is, or the gradient of a product."""
    body, is_score = Body(), argument == SCORE
    x = Value(body, Instr("load", torch.float32, (), Access(argument, 0)))
    if is_score:
        x = (x.rounded(given.query.dtype) * given.scale).rounded(given.scaled)
    if given.mask is not None:
        mask = Value(body, Instr("load", given.mask.dtype, (), Access(MASK, 0)))
        if mask.dtype is torch.bool:
            fill = x.like(given.fill if is_score else 0).rounded(given.masked)
            x = where(mask, fill, x) if given.fills_on else where(mask, x, fill)
        elif is_score:
            x = (x + mask.to(x.dtype)).rounded(given.masked)
    x = x if is_score else x * given.scale
    body.add(Instr("store", x.dtype, (x.position,), Access(RESULT, 0)))
    return Kernel((), (), pruned(body.instrs), given.query.device)
