"""Unrolls the loop that takes packed weights apart, so that each point loads a whole element."""

import operator
from dataclasses import replace

import torch

from ..._core.index import Expr, variables
from ...ir.body import Body, needed, pruned
from ...ir.dtypes import INTEGERS
from ...ir.kernel import EFFECTS, Instr, Kernel, const
from ...ir.rows import split_rows
from ...ir.value import Value, apply

_MOST_PARTS = 8
_TESTS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "bit_and": operator.and_}


def with_unpacking_unrolled(kernel: Kernel) -> Kernel:
    """Applies to a single sweep that only reduces, as a matmul of one row does."""
    if len(kernel.inner) < 2 or not _unpacks(kernel, part := kernel.inner[-1]):
        return kernel
    source, body = kernel.body, Body()
    sweeps = split_rows(kernel).sweeps
    if len(sweeps) > 1 or any(source[at].op in (*EFFECTS, "scan") for at in sweeps[0].inside):
        return kernel
    reduces = [at for at, instr in enumerate(source) if instr.op == "reduce"]
    terms = needed(source, [source[at].args[0] for at in reduces])
    assert isinstance(part.extent, int)
    copies = [
        body.splice(source, {part: number}, lambda instr: _folded(body, instr), terms)
        for number in range(part.extent)
    ]
    waiting = iter(reduces)

    def emit(instr: Instr) -> int:
        if instr.op == "reduce":
            term = source[next(waiting)].args[0]
            total, *others = [Value.at(body, copy[term]) for copy in copies]
            for other in others:
                total = apply(instr.attr, total, other)
            instr = instr._replace(args=(total.position,))
        return body.add(instr)

    body.splice(source, {part: 0}, emit)
    return replace(kernel, inner=kernel.inner[:-1], body=pruned(body.instrs))


def _unpacks(kernel: Kernel, part: Expr) -> bool:
    others = set(kernel.loops) - {part}
    is_short = isinstance(part.extent, int) and part.extent <= _MOST_PARTS
    return is_short and any(
        instr.op == "load" and instr.dtype in INTEGERS and variables(instr.attr.index) == others
        for instr in kernel.body
    )


def _folded(body: Body, instr: Instr) -> int:
    """Adds an instruction, without the tests of which part it is, whose answers are now known."""
    known = [Value.at(body, arg).constant for arg in instr.args]
    if instr.op == "index" and isinstance(instr.attr, int):
        return body.add(const(instr.attr, instr.dtype))
    if not known or (first := known[0]) is None:
        return body.add(instr)
    if instr.op == "where":
        return instr.args[1 if first else 2]
    if instr.op == "load":
        return (
            body.add(instr._replace(args=()))
            if first
            else Value(body, const(0, torch.int64)).to(instr.dtype).position
        )
    if instr.op == "cast" and instr.dtype in INTEGERS and isinstance(first, int):
        return body.add(const(first, instr.dtype))
    if instr.op in _TESTS and (second := known[1]) is not None:
        return body.add(const(_TESTS[instr.op](first, second), instr.dtype))
    return body.add(instr)
