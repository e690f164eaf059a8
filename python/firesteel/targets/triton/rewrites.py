"""Rewrites of a kernel that pay only on a GPU."""

import dataclasses

from ...ir.body import Body, pruned
from ...ir.dtypes import INTEGERS, highest
from ...ir.kernel import Instr, Kernel, const

# As the op of a `reduce` of `x`. It never leaves this target.
SHIFTED_EXP_SUM = "shifted_exp_sum"


def with_half_open_ranges(kernel: Kernel) -> Kernel:
    """Triton vectorises under the masks `0 <= i` and `i < 64`, but not `-1 < i` or `i <= 63`."""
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
    """The sum of `exp(x - max(x))` is gathered in the sweep that finds the maximum."""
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
