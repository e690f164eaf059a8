"""Variances and softmaxes' sums. The IR takes two sweeps for one, and a GPU may do with one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from .body import pruned
from .kernel import Index, Instr, Kernel, const, points_of
from .value import Value, where

# As the op of a `reduce` of `x` and perhaps a mask: the sum of squares about the row's mean.
# It is no part of a plan. Whoever writes it into a kernel also takes it out.
SQUARED_DEVIATIONS = "squared_deviations"
# Likewise, of `x`: the sum of `exp(x - max(x))`.
SHIFTED_EXP_SUM = "shifted_exp_sum"


def row_sum(x: Value, mask: Value | None = None) -> Value:
    kept = x if mask is None else where(mask, x, 0)
    return Value(x.body, Instr("reduce", x.dtype, (kept.position,), "add"))


def summary(x: Value, length: Index, mask: Value | None) -> tuple[Value, Value, Value]:
    """Computes a row's count, sum and squared deviations, in a form that `find_variances` knows."""
    count = x.like(length) if mask is None else row_sum(mask.to(x.dtype))
    total = row_sum(x, mask)
    deviation = x - total / count
    return count, total, row_sum(deviation * deviation, mask)


def find_variances(kernel: Kernel) -> dict[int, tuple[int, ...]]:
    """Finds each sum of squared deviations, with the positions of its `x` and of any mask."""
    body, found = kernel.body, {}
    length = points_of(kernel.inner)
    for position in range(len(body)):
        for is_masked in (False, True):
            square, *mask = _summed(body, position, is_masked) or (None,)
            if square is None or body[square].op != "mul" or len(set(body[square].args)) > 1:
                continue
            deviation = body[body[square].args[0]]
            if deviation.op != "sub" or body[deviation.args[1]].op != "div":
                continue
            x, mean = deviation.args
            total, count = body[mean].args
            if _summed(body, total, is_masked) == (x, *mask) and _counts(body, count, mask, length):
                found[position] = (x, *mask)
    return found


def with_one_sweep(kernel: Kernel, variances: Mapping[int, tuple[int, ...]]) -> Kernel:
    body = list(kernel.body)
    for position, args in variances.items():
        body[position] = Instr("reduce", body[position].dtype, args, SQUARED_DEVIATIONS)
    return replace(kernel, body=pruned(body)) if variances else kernel


def with_online_softmax(kernel: Kernel) -> Kernel:
    """Gathers the sum of `exp(x - max(x))` in the sweep that finds the maximum."""
    body = list(kernel.body)
    for position, instr in enumerate(body):
        if instr.op != "reduce" or instr.attr != "add" or body[instr.args[0]].op != "exp":
            continue
        shifted = body[body[instr.args[0]].args[0]]
        if shifted.op == "sub":
            x, peak = shifted.args
            if body[peak] == Instr("reduce", instr.dtype, (x,), "maximum"):
                body[position] = Instr("reduce", instr.dtype, (x,), SHIFTED_EXP_SUM)
    return replace(kernel, body=pruned(body))


def _summed(body: Sequence[Instr], position: int, is_masked: bool) -> tuple[int, ...] | None:
    """Returns what a `row_sum` was given."""
    instr = body[position]
    if instr.op != "reduce" or instr.attr != "add":
        return None
    if not is_masked:
        return instr.args
    kept = body[instr.args[0]]
    if kept.op != "where" or body[kept.args[2]] != const(0, instr.dtype):
        return None
    return kept.args[1], kept.args[0]


def _counts(body: Sequence[Instr], position: int, mask: Sequence[int], length: Index) -> bool:
    instr = body[position]
    if mask:
        ones = _summed(body, position, is_masked=False)
        return ones is not None and body[ones[0]] == Instr("cast", instr.dtype, tuple(mask))
    if isinstance(length, int):
        return instr == const(length, instr.dtype)
    return instr.op == "cast" and body[instr.args[0]] == Instr("index", torch.int64, (), length)
