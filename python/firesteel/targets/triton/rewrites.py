"""Rewrites of a kernel that pay only on a GPU."""

import dataclasses

import torch

from ...ir.body import Body, pruned
from ...ir.dtypes import INTEGERS, NARROW_FLOATS, highest
from ...ir.kernel import Instr, Kernel, const, operands
from ...ir.value import Value

# As the op of a `reduce` of `x`. It never leaves this target.
SHIFTED_EXP_SUM = "shifted_exp_sum"


def with_half_open_ranges(kernel: Kernel) -> Kernel:
    """Rewrites `-1 < i` and `i <= 63` as `0 <= i` and `i < 64`, under which Triton vectorises."""
    body = Body()

    def emit(instr: Instr) -> int:
        if instr.op in ("lt", "le"):
            side = int(instr.op == "le")
            limit = body.instrs[instr.args[side]]
            if (
                limit.op == "const"
                and limit.dtype in INTEGERS
                and limit.attr < highest(limit.dtype)
            ):
                args = list(instr.args)
                args[side] = body.add(const(limit.attr + 1, limit.dtype))
                instr = instr._replace(op="lt" if side else "le", args=tuple(args))
        return body.add(instr)

    body.splice(kernel.body, emit=emit)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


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
    return dataclasses.replace(kernel, body=pruned(body))


def with_quick_sigmoids(kernel: Kernel) -> Kernel:
    """Computes `a / (1 + exp(b))` in a third of the instructions, where it ends up in 16 bits."""
    source, body = kernel.body, Body()
    coarse = _seen_only_in_16_bits(kernel)
    positions = iter(range(len(source)))

    def emit(instr: Instr) -> int:
        if next(positions) not in coarse or instr.op != "div":
            return body.add(instr)
        total = body.instrs[instr.args[1]]
        terms = sorted([body.instrs[at] for at in total.args], key=lambda term: term.op)
        if total.op != "add" or terms[0] != const(1, torch.float32) or terms[1].op != "exp":
            return body.add(instr)
        growth = Value(body, terms[1]._replace(op="quick_exp"))
        # A quarter of any float has a reciprocal that is not denormal.
        quarter = Value(
            body, Instr("fma", torch.float32, (growth.position, *[growth.like(0.25).position] * 2))
        )
        inverse = Value(body, Instr("quick_reciprocal", torch.float32, (quarter.position,)))
        return (Value.at(body, instr.args[0]) * (inverse * 0.25)).position

    body.splice(source, emit=emit)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


def _seen_only_in_16_bits(kernel: Kernel) -> set[int]:
    """Finds the float32 values that reach only a narrow float, and that through arithmetic."""
    shown: set[int] = set()
    for at, instr in reversed(list(enumerate(kernel.body))):
        hides = instr.op == "cast" and instr.dtype in NARROW_FLOATS
        if not hides and (
            at in shown or instr.op not in ("add", "sub", "mul", "div", "neg", "fma")
        ):
            shown.update(operands(instr))
    return {at for at, i in enumerate(kernel.body) if i.dtype is torch.float32} - shown
