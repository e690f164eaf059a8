"""Cheaper float32 divisions and `erf`, where the last place of an exact one could not show."""

import dataclasses
import math
from collections.abc import Container, Sequence

import torch

from ...ir.body import Body, pruned
from ...ir.dtypes import NARROW_FLOATS
from ...ir.kernel import Instr, Kernel, const, operands
from ...ir.math import copysign, fma
from ...ir.rows import dependencies
from ...ir.value import Value, where

# These keep a relative error small. A sum may not, but eager's sigmoid and `erf` are inexact too.
_SCALING = ("mul", "div", "neg", "abs", "where")
_ARITHMETIC = (*_SCALING, "add", "sub", "fma")
# log2(erfc(t)) / t as a polynomial in t, highest power first. It falls without bound.
_LOG_OF_ERFC = (
    *(-2.4038867e-05, 0.00025883038, -0.0008400547, -0.0019231578),
    *(0.029349051, -0.14902994, -0.91828865, -1.6279185),
)


def with_shortcuts(kernel: Kernel) -> Kernel:
    source, body = kernel.body, Body()
    if not any(instr.op in ("div", "erf") and instr.dtype is torch.float32 for instr in source):
        return kernel
    coarse, scaled = (_seen_only_in_16_bits(kernel, ops) for ops in (_ARITHMETIC, _SCALING))
    by_sums = _divisions_by_sums(kernel)
    positions = iter(range(len(source)))

    def emit(instr: Instr) -> int:
        at = next(positions)
        if instr.op == "erf" and at in coarse and _is_only_added_to_one(source, at):
            return _quick_erf(Value.at(body, instr.args[0])).position
        if instr.op != "div":
            return body.add(instr)
        a, b = (Value.at(body, arg) for arg in instr.args)
        if at in coarse and (inverse := _quick_sigmoid(b)) is not None:
            return (a * inverse).position
        if at in scaled:
            return body.add(instr._replace(op="quick_div"))
        return _by_reciprocal(a, b).position if at in by_sums else body.add(instr)

    body.splice(source, emit=emit)
    return dataclasses.replace(kernel, body=pruned(body.instrs))


def _quick_sigmoid(divisor: Value) -> Value | None:
    """Computes the reciprocal of `1 + exp(x)` in a third of the instructions."""
    body = divisor.body
    total = body.instrs[divisor.position]
    terms = sorted([body.instrs[at] for at in total.args], key=lambda term: term.op)
    if total.op != "add" or terms[0] != const(1, torch.float32) or terms[1].op != "exp":
        return None
    # A quarter of any float has a reciprocal that is not denormal.
    quarter = fma(Value(body, terms[1]._replace(op="quick_exp")), 0.25, 0.25)
    return Value(body, Instr("quick_reciprocal", torch.float32, (quarter.position,))) * 0.25


def _is_only_added_to_one(body: Sequence[Instr], at: int) -> bool:
    one = const(1, torch.float32)
    users = [instr for instr in body if at in instr.args]
    return all(x.op == "add" and one in [body[arg] for arg in x.args] for x in users)


def _quick_erf(x: Value) -> Value:
    """Is off by 3e-7 at most, however small the result, in half of libdevice's instructions."""
    size, power = abs(x), x.like(_LOG_OF_ERFC[0])
    for coefficient in _LOG_OF_ERFC[1:]:
        power = fma(power, size, coefficient)
    return copysign(1 - Value(x.body, Instr("quick_exp2", x.dtype, ((power * size).position,))), x)


def _by_reciprocal(a: Value, b: Value) -> Value:
    """Multiplies by a reciprocal that a row shares, and corrects the product by its remainder.

    That is exact if the quotient is a float, and otherwise off by next to nothing over half an ulp.
    """
    size = abs(b)
    scale = where(size > 2.0**100, b.like(2.0**-64), where(size < 2.0**-100, b.like(2.0**64), 1))
    a, b = a * scale, b * scale
    inverse = 1 / b
    guess = a * inverse
    rest = fma(-b, guess, a)
    # Otherwise the guess is right: it is exact, a zero with its sign, an infinity or NaN.
    return where((abs(rest) > 0) & (abs(rest) < math.inf), fma(rest, inverse, guess), guess)


def _divisions_by_sums(kernel: Kernel) -> set[int]:
    """Finds where each point of a row is divided by one number, which comes from a sum."""
    varies = [not loops.isdisjoint(kernel.inner) for loops in dependencies(kernel)]
    summed: set[int] = set()
    for at, instr in enumerate(kernel.body):
        if instr.attr == "add" if instr.op == "reduce" else not summed.isdisjoint(instr.args):
            summed.add(at)
    return {
        at
        for at, (op, dtype, args, _) in enumerate(kernel.body)
        if op == "div" and dtype is torch.float32 and args[1] in summed
        if varies[at] and not varies[args[1]]
    }


def _seen_only_in_16_bits(kernel: Kernel, through: Container[str]) -> set[int]:
    """Finds the float32 values that reach only a narrow float, and that through these ops."""
    shown: set[int] = set()
    for at, instr in reversed(list(enumerate(kernel.body))):
        hides = instr.op == "cast" and instr.dtype in NARROW_FLOATS
        if not hides and (at in shown or instr.op not in through):
            shown.update(operands(instr))
    return {at for at, i in enumerate(kernel.body) if i.dtype is torch.float32} - shown
