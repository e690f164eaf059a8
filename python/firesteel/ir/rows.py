"""How a kernel's instructions fall into sweeps over a row. Both targets follow this."""

from typing import NamedTuple

from .._core.index import Expr, variables
from .kernel import EFFECTS, Kernel, binding_of, index_of, operands


class Sweep(NamedTuple):
    """One pass over the inner loops."""

    before: list[int]  # Computed once per row, ahead of the pass.
    # Computed at each point, in order, the effects last. Each `reduce` here gathers its operand
    # and is complete when the pass ends. A value that two passes need is in both.
    inside: list[int]


class Rows(NamedTuple):
    sweeps: list[Sweep]
    after: list[int]  # Computed once per row, at its end. Without inner loops, everything.


def dependencies(kernel: Kernel) -> list[frozenset[Expr]]:
    """Lists, for each instruction, the loops that it changes with."""
    inner = frozenset(kernel.inner)
    found: list[frozenset[Expr]] = []
    for instr in kernel.body:
        loops = frozenset[Expr]().union(*[found[operand] for operand in operands(instr)])
        if (index := index_of(instr)) is not None:
            loops |= {v for v in variables(index) if binding_of(v) is None}
        if instr.op == "reduce":
            loops -= inner
        elif instr.op == "scan":
            loops |= inner
        elif instr.op == "scatter":
            loops = frozenset(kernel.loops)
        found.append(loops)
    return found


def split_rows(kernel: Kernel) -> Rows:
    body = kernel.body
    varies = [not loops.isdisjoint(kernel.inner) for loops in dependencies(kernel)]
    # The first pass that can compute each instruction; for a reduce, that can use it.
    stage: list[int] = []
    for instr in body:
        stage.append(max([stage[o] for o in operands(instr)], default=0) + (instr.op == "reduce"))
    roots = {at: stage[at] - 1 for at, instr in enumerate(body) if instr.op == "reduce"}
    roots |= {at: stage[at] for at, i in enumerate(body) if i.op in EFFECTS and varies[at]}
    count = max(roots.values(), default=-1) + 1
    loaded = {instr.attr.buffer for instr in body if instr.op == "load"}
    for at in roots:
        # Writing in place waits for the last pass, since each pass may load again.
        if body[at].op == "store" and body[at].attr.buffer in loaded:
            roots[at] = count - 1

    once = [at for at, instr in enumerate(body) if not varies[at] and instr.op != "reduce"]
    early = [at for at in once if body[at].op not in EFFECTS and stage[at] < count]
    sweeps = []
    for number in range(count):
        live = {at for at, sweep in roots.items() if sweep == number}
        for at in range(max(live, default=-1), -1, -1):
            if at in live:
                live.update(operand for operand in operands(body[at]) if varies[operand])
        before = [at for at in early if stage[at] == number]
        sweeps.append(Sweep(before, _effects_last(kernel, live)))
    return Rows(sweeps, _effects_last(kernel, set(once).difference(early)))


def _effects_last(kernel: Kernel, positions: set[int]) -> list[int]:
    return sorted(positions, key=lambda at: (kernel.body[at].op in EFFECTS, at))
