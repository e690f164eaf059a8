"""Rewrites of a kernel that pay only on a GPU."""

import dataclasses

import torch

from ...ir.body import Body, pruned
from ...ir.dtypes import INTEGERS, NARROW_FLOATS, highest
from ...ir.kernel import Instr, Kernel, const, const_value
from ...ir.ops import OPS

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

    def unrounded(at: int) -> int | None:
        op, narrow, args, _ = body.instrs[at]
        is_exact = op == "cast" and narrow in NARROW_FLOATS and fits(args[0], narrow)
        return args[0] if is_exact else None

    def emit(instr: Instr) -> int:
        if instr.op == "cast" and instr.dtype is torch.float32:
            if (wide := unrounded(instr.args[0])) is not None:
                return wide
            # What is inlined under a mask comes as a choice between it and zero.
            op, _, args, _ = body.instrs[instr.args[0]]
            choices = [x for x in map(unrounded, args[1:]) if x is not None]
            if op == "where" and len(choices) == 2:
                return body.add(Instr(op, instr.dtype, (args[0], *choices)))
        return body.add(instr)

    body.splice(kernel.body, emit=emit)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


def with_shared_loads(kernel: Kernel) -> Kernel:
    """Drops the mask of a load that is also made without one, as of a norm's scale in a pool."""
    source = list(kernel.body)
    plain = {instr.attr for instr in source if instr.op == "load" and not instr.args}
    for at, instr in enumerate(kernel.body):
        if instr.op == "load" and instr.args and instr.attr in plain and _is_hidden(kernel, at):
            source[at] = instr._replace(args=())
    body = Body()
    body.splice(source)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


def _is_hidden(kernel: Kernel, load: int) -> bool:
    """Whether all that follows from a load is thrown away where its mask is false."""
    (mask,), reached = kernel.body[load].args, {load}
    for at, (op, _, args, _) in enumerate(kernel.body):
        if not reached.isdisjoint(args[2:] if op == "where" and args[0] == mask else args):
            if op not in OPS and op not in ("cast", "where"):
                return False
            reached.add(at)
    return True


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
