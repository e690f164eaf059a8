"""Rewrites of a kernel that pay only on a GPU."""

import dataclasses

import torch

from ...ir.body import Body, pruned
from ...ir.dtypes import INTEGERS, NARROW_FLOATS, highest
from ...ir.kernel import Instr, Kernel, const, const_value

_CHOICES = ("where", "minimum", "maximum", "neg", "abs")


def without_exact_roundings(kernel: Kernel) -> Kernel:
    """Drops the way through a narrow float of a value that fits in it.

    That is a byte, such as a quantised weight, or a choice among such floats, as in a ReLU.
    """
    body = Body()

    def fits(at: int, narrow: torch.dtype, depth: int = 3) -> bool:
        op, _, args, _ = instr = body.instrs[at]
        if op == "const":
            return const_value(instr) == 0
        if op == "cast":
            source = body.instrs[args[0]].dtype
            return source is narrow or source.itemsize == 1
        choices = args[1:] if op == "where" else args
        return op in _CHOICES and depth > 0 and all(fits(x, narrow, depth - 1) for x in choices)

    def emit(instr: Instr) -> int:
        if instr.op == "cast" and instr.dtype is torch.float32:
            op, narrow, args, _ = body.instrs[instr.args[0]]
            if op == "cast" and narrow in NARROW_FLOATS and fits(args[0], narrow):
                return args[0]
        return body.add(instr)

    body.splice(kernel.body, emit=emit)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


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
