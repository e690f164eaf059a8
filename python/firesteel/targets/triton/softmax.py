"""Online softmax: the sum of `exp(x - max(x))` is gathered in the sweep that finds the maximum."""

import dataclasses

from ...ir.body import pruned
from ...ir.kernel import Instr, Kernel

# As the op of a `reduce` of `x`. It never leaves this target.
SHIFTED_EXP_SUM = "shifted_exp_sum"


def with_online_softmax(kernel: Kernel) -> Kernel:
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
