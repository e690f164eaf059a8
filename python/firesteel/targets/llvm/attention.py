"""Attention over all keys, the earlier ones, or the blocks that a user's mask lists.

The extension multiplies, and calls two generated kernels on the scores of a tile of rows. The
launch is laid out as `rust/src/matmul/attention.rs` reads it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

import torch

from ..._core.index import dot, symbol, var
from ...ir.attention import POSITIONS, RESULT, SCORE, Attention, PlainAttention
from ...ir.body import Body, pruned
from ...ir.kernel import Access, Index, Instr, Kernel, signature
from ...ir.math import exp, log, where
from ...ir.plan import Call, Plan, View
from ...ir.target import KernelRequest, KernelTable, Serves
from ...ir.value import Value, lift
from ...runtime.cpu import CpuKernel
from .extension import ExtensionJob, compile_callee, extension_kernel

_TALLEST_TILE = 128
_CAUSAL_TILE = 48  # Half of a tile's last columns are computed in vain.
_SCORES = "scores"
# What the extension gives the first kernel. No size of a graph has such a name.
_PITCH, _ROWS, _COLUMNS = (symbol(f"tile_{name}", 1) for name in ("pitch", "rows", "columns"))
_STARTS = [symbol(f"first_{name}", 0, 2**30) for name in POSITIONS]
_GIVEN = [_SCORES, *[size.name for size in (_PITCH, _ROWS, _COLUMNS, *_STARTS)]]
_HINTS = dict.fromkeys([*_GIVEN, "tile_length"], 128)
_OUT_OF_MEMORY = "MemoryError", "attention could not allocate room for its scores"


class _Keys(IntEnum):
    """Which keys a tile of rows meets, as `Keys` in rust/src/matmul."""

    LISTED = 0
    ALL = 1
    EARLIER = 2


def with_attention(plan: Plan, compiled: KernelTable, serves: Serves) -> Plan:
    steps = list(plan.steps)
    for at, step in enumerate(steps):
        if not isinstance(step, Call):
            continue
        if isinstance(step.target, Attention) and serves(step.target.tensors[0].device):
            steps[at] = _over_listed_blocks(plan, step, step.target, compiled)
        elif isinstance(step.target, PlainAttention):
            steps[at] = _plain(plan, step, step.target, compiled)
    return replace(plan, steps=tuple(steps))


def _over_listed_blocks(
    plan: Plan, call: Call, attention: Attention, compiled: KernelTable
) -> Call:
    given: dict[str, View] = {x.buffer: arg for x, arg in zip(attention.tensors, call.args)}
    # Without a list of full blocks the other comes twice, and a block counts once.
    full = "full" if "full_counts" in given else "some"
    lists = [f"{kind}_{part}" for kind in ("some", full) for part in ("counts", "blocks")]
    tensors = [given[name] for name in ("query", "key", "value", "out", "lse", "peak", *lists)]
    height = attention.block[0]
    tiling = *attention.block, min(height & -height, _TALLEST_TILE)
    modify = _modification(attention)
    return _launch(plan, call, _Keys.LISTED, tensors, tiling, modify, given, compiled)


def _plain(plan: Plan, call: Call, attention: PlainAttention, compiled: KernelTable) -> Call:
    query, key, value, out, lse, mask = call.args
    # The places of `peak` and of the lists are filled, and not used.
    tensors = [query, key, value, out, *[lse] * 6]
    keys, tile = (
        (_Keys.EARLIER, _CAUSAL_TILE) if attention.is_causal else (_Keys.ALL, _TALLEST_TILE)
    )
    modify = _scaling(attention, mask, query.device)
    return _launch(plan, call, keys, tensors, (0, 0, tile), modify, {"mask": mask}, compiled)


def _launch(
    plan: Plan,
    call: Call,
    keys: _Keys,
    tensors: Sequence[View],
    tiling: Sequence[int],
    modify: Kernel,
    captured: Mapping[str, View],
    compiled: KernelTable,
) -> Call:
    buffers, sizes, _ = signature(modify)
    parameters = [*buffers, *[size.name for size in sizes]]
    numbers = (
        *[number for x in tensors for number in _layout(x)],
        *tiling,
        *[parameters.index(name) if name in parameters else len(parameters) for name in _GIVEN],
        *[0 if size.name in _GIVEN else size for size in sizes],
    )
    tensors = [*tensors, *[captured.get(name, tensors[3]) for name in buffers]]

    if (generated := compiled.get(key := (ExtensionJob.ATTENTION, keys, modify))) is None:
        softmax = _softmax(modify.device, is_flex=keys is _Keys.LISTED)
        first = compile_callee(KernelRequest("scores", modify, {**plan.hints, **_HINTS}), compiled)
        second = compile_callee(KernelRequest("softmax", softmax, _HINTS), compiled)
        assert isinstance(first.kernel, CpuKernel)
        failures = (*first.kernel.failures, _OUT_OF_MEMORY)
        counts = len(buffers), len(sizes), len(failures)
        description = ExtensionJob.ATTENTION, first, second, *counts, keys
        arity = len(tensors), len(numbers), 0
        generated = compiled[key] = extension_kernel("attention", description, arity, failures)
    args = (*[plan.buffers[x.buffer].view() for x in tensors], *numbers)
    return replace(call, target=generated.kernel, args=args, code=generated.text)


def _layout(x: View) -> list[Index]:
    """Lists the offset, four strides and four sizes."""
    sizes, strides = (*x.sizes, 1)[:4], (*x.strides, 0)[:4]
    return [x.offset, *[0 if size == 1 else step for size, step in zip(sizes, strides)], *sizes]


def _modification(attention: Attention) -> Kernel:
    """Builds the kernel that scales, modifies and masks a rectangle of scores in place."""
    row, column, body = var("i0", _ROWS), var("i1", _COLUMNS), Body()
    place = Access(_SCORES, row * _PITCH + column)
    offsets: list[Index] = [0, 0, row, column]
    positions = zip(POSITIONS, _STARTS, offsets)
    arguments = {name: lift(body, start + at, torch.int32) for name, start, at in positions}
    arguments[SCORE] = Value(body, Instr("load", torch.float32, (), place)) * attention.scale

    def emit(instr: Instr) -> int:
        if instr.op == "load" and instr.attr.buffer in arguments:
            return arguments[instr.attr.buffer].position
        if instr.op == "store" and instr.attr.buffer == RESULT:
            results.append(Value.at(body, instr.args[0]))
            return instr.args[0]
        return body.add(instr)

    results: list[Value] = []
    assert attention.mask is not None
    for formula in (attention.mask, attention.score):
        body.splice(formula.body, emit=emit)
    body.add(
        Instr("store", torch.float32, (where(results[0], results[1], -math.inf).position,), place)
    )
    return Kernel((row, column), (), pruned(body.instrs), attention.score.device)


def _scaling(attention: PlainAttention, mask: View | None, device: torch.device) -> Kernel:
    """Builds the kernel that scales and masks a rectangle of scores in place."""
    row, column, body = var("i0", _ROWS), var("i1", _COLUMNS), Body()
    place = Access(_SCORES, row * _PITCH + column)
    offsets: list[Index] = [0, 0, row, column]
    at = [start + offset for start, offset in zip(_STARTS, offsets)]
    score = Value(body, Instr("load", torch.float32, (), place)) * attention.scale
    if attention.is_causal:
        is_seen = lift(body, at[3], torch.int32) <= lift(body, at[2], torch.int32)
        score = where(is_seen, score, -math.inf)
    if mask is not None:
        strides = [0 if size == 1 else step for size, step in zip(mask.sizes, mask.strides)]
        element = Access("mask", dot(at[-mask.rank :], strides, mask.offset))
        score += Value(body, Instr("load", mask.dtype, (), element)).to(torch.float32)
    body.add(Instr("store", torch.float32, (score.position,), place))
    return Kernel((row, column), (), tuple(body.instrs), device)


def _softmax(device: torch.device, is_flex: bool) -> Kernel:
    """Builds the kernel that turns rows of scores into weights in place, with `lse` and `peak`."""
    row, column, body = var("i0", _ROWS), var("j0", symbol("tile_length", 0)), Body()
    place = Access(_SCORES, row * column.extent + column)

    def over_row(combine: str, x: Value) -> Value:
        return Value(body, Instr("reduce", x.dtype, (x.position,), combine))

    score = Value(body, Instr("load", torch.float32, (), place))
    peak = over_row("maximum", score)
    # A row with every key masked out gives zeros.
    is_empty = peak == -math.inf
    weight = exp(score - peak)
    total = where(is_empty, 1, over_row("add", weight))
    results = {place: where(is_empty, 0, weight * (1 / total))}
    if is_flex:
        results[Access("lse", row)] = (peak + log(total)) / math.log(2)
        results[Access("peak", row)] = peak / math.log(2)
    else:
        results[Access("lse", row)] = where(is_empty, 0, peak) + log(total)
    for access, value in results.items():
        body.add(Instr("store", torch.float32, (value.position,), access))
    return Kernel((row,), (column,), tuple(body.instrs), device)
