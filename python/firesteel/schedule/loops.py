"""Gives each kernel the fewest and simplest loops, in the order that its memory lies in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .._core.index import Expr, evaluate, merge_dims, split_dims, substitute, var, variables
from ..ir.body import Body, pruned
from ..ir.kernel import ACCESSES, EFFECTS, Index, Instr, Kernel, bound_var, points_of
from ..ir.plan import Plan
from ..ir.rows import dependencies
from .size import is_small

Reshape = Callable[[Sequence[Expr], Sequence[Index]], tuple[list[Expr], dict[Expr, Index]]]


def arrange_loops(plan: Plan) -> Plan:
    steps = [arranged(plan, step) if isinstance(step, Kernel) else step for step in plan.steps]
    return replace(plan, steps=tuple(steps))


def arranged(plan: Plan, kernel: Kernel) -> Kernel:
    kernel = _reshaped(_without_idle_rows(_simplified(kernel)), split_dims)
    steps = step_sizes(plan, kernel)
    outer = sorted(kernel.outer, key=lambda loop: -steps[loop])
    in_order = any(instr.op in ("scan", "scatter") for instr in kernel.body)
    inner = kernel.inner if in_order else sorted(kernel.inner, key=lambda loop: -steps[loop])
    return _reshaped(replace(kernel, outer=tuple(outer), inner=tuple(inner)), merge_dims)


def step_sizes(plan: Plan, kernel: Kernel) -> dict[Expr, float]:
    """Measures how far memory moves with each loop: a mean of logarithms, weighted by bytes."""
    totals, weights = dict.fromkeys(kernel.loops, 0.0), dict.fromkeys(kernel.loops, 0.0)
    if len(kernel.loops) < 2:
        return totals
    for instr in kernel.accesses():
        index = instr.attr.index
        loops = variables(index)
        size = plan.hint(points_of(loops)) * instr.dtype.itemsize
        weight = size * (1 if instr.op == "load" else 1.5)  # A scattered store costs more.
        origin = {**plan.hints, **{loop.name: 0 for loop in loops}}
        start = evaluate(index, origin)
        for loop in loops.intersection(totals):
            step = abs(evaluate(index, origin | {loop.name: 1}) - start)
            totals[loop] += weight * math.log2(1 + step)
            weights[loop] += weight
    return {loop: totals[loop] / weights[loop] if weights[loop] else math.inf for loop in totals}


def _simplified(kernel: Kernel) -> Kernel:
    """Undoes what only inlining needed: binds of plain indices, and selections made twice."""
    if not any(instr.op in ("bind", "where") for instr in kernel.body):
        return kernel
    body = Body()
    positions: dict[Expr, Index] = {}

    def emit(instr: Instr) -> int:
        if positions and instr.op == "index":
            instr = instr._replace(attr=substitute(instr.attr, positions))
        elif positions and instr.op in ACCESSES:
            access = instr.attr._replace(index=substitute(instr.attr.index, positions))
            instr = instr._replace(attr=access)
        elif instr.op == "where":
            mask, chosen, otherwise = instr.args
            if (nested := body.instrs[chosen]).op == "where" and nested.args[0] == mask:
                instr = instr._replace(args=(mask, nested.args[1], otherwise))
        position = body.add(instr)
        bound = body.instrs[instr.args[0]] if instr.op == "bind" else None
        if bound is not None and bound.op == "index" and is_small(bound.attr):
            positions[bound_var(position, instr.attr)] = bound.attr
        return position

    body.splice(kernel.body, emit=emit)
    return replace(kernel, body=pruned(body.instrs))


def _without_idle_rows(kernel: Kernel) -> Kernel:
    """Makes inner loops ordinary ones, or drops them, if nothing works along a row any more."""
    if not kernel.inner or any(i.op in ("reduce", "scan", "scatter") for i in kernel.body):
        return kernel
    at_each_point = {
        not loops.isdisjoint(kernel.inner)
        for instr, loops in zip(kernel.body, dependencies(kernel))
        if instr.op in EFFECTS
    }
    if len(at_each_point) > 1:
        return kernel
    return replace(kernel, outer=kernel.loops if True in at_each_point else kernel.outer, inner=())


def _reshaped(kernel: Kernel, reshape: Reshape) -> Kernel:
    for level, prefix in (("outer", "o"), ("inner", "r")):
        loops = getattr(kernel, level)
        new, mapping = reshape(loops, kernel.indices()) if loops else ([], {})
        if tuple(new) != loops:
            # Names of its own keep each level apart from the other.
            named = {loop: var(f"{prefix}{at}", loop.extent) for at, loop in enumerate(new)}
            mapping = {old: substitute(mapping.get(old, old), named) for old in loops}
            changes = {level: tuple(named.values()), "body": _substituted(kernel, mapping)}
            kernel = replace(kernel, **changes)  # type: ignore[arg-type]
    return kernel


def _substituted(kernel: Kernel, mapping: Mapping[Expr, Index]) -> tuple[Instr, ...]:
    body = Body()
    body.splice(kernel.body, mapping)
    return tuple(body.instrs)
