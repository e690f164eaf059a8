"""Which loop of a kernel runs across vector lanes, how widely, and what its work costs."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._core.index import Expr, evaluate, stride, variables
from ...ir.kernel import ACCESSES, Index, Instr, Kernel, binding_of
from ...ir.ops import OPS
from ...ir.rows import dependencies
from .isa import Cpu
from .memory import DENSE_STRIDE

_FREE = frozenset({"const", "scalar", "bind", "bitcast"})
_HORIZONTAL = 12  # The cost of folding a vector's lanes into one.


class Strategy(NamedTuple):
    vector: Expr | None  # The last inner loop (row mode) or an outer one (column mode).
    cost: int  # Of one vector of points, in simple instructions.


def cost_of(instr: Instr) -> int:
    return OPS[instr.op].cost if instr.op in OPS else int(instr.op not in _FREE)


def choose(kernel: Kernel, hints: Mapping[str, int], cpu: Cpu) -> Strategy:
    model = _Model(kernel, hints, cpu)
    candidates = kernel.inner[-1:] + kernel.outer[-1:]
    if not candidates:
        return Strategy(None, 1)
    vector = min(candidates, key=model.total)
    return Strategy(vector, max(1, round(model.total(vector) * cpu.lanes / model.points)))


def is_serial(body: Iterable[Instr]) -> bool:
    """Whether each point of a sweep must be complete before the next begins."""
    instrs = list(body)
    targets = [instr.attr.buffer for instr in instrs if instr.op == "scatter"]
    return len(set(targets)) < len(targets) or any(instr.op == "scan" for instr in instrs)


class _Model:
    def __init__(self, kernel: Kernel, hints: Mapping[str, int], cpu: Cpu) -> None:
        self.kernel, self.lanes = kernel, cpu.lanes
        self.loops = dependencies(kernel)
        self.extents = {loop: max(1, evaluate(loop.extent, hints)) for loop in kernel.loops}
        self.points = math.prod(self.extents.values())
        self.rows = math.prod(self.extents[loop] for loop in kernel.outer)

    def total(self, vector: Expr) -> float:
        """The instructions that the whole kernel runs if `vector` is the vector's var."""
        kernel, extent = self.kernel, self.extents[vector]
        along_rows = vector in kernel.inner
        lanes = 1 if along_rows and is_serial(kernel.body) else min(self.lanes, extent)
        vectors_per_point = math.ceil(extent / lanes) / extent
        total = 0.0
        for instr, loops in zip(kernel.body, self.loops):
            cost = cost_of(instr)
            if instr.op in ACCESSES and vector in loops:
                cost = self._access(instr, vector, lanes)
            if instr.op == "reduce":
                total += self.points * vectors_per_point + along_rows * self.rows * _HORIZONTAL
            elif not loops.isdisjoint(kernel.inner):
                total += cost * self.points * vectors_per_point
            else:
                total += cost * self.rows * (1 if along_rows else vectors_per_point)
        return total

    def _access(self, instr: Instr, vector: Expr, lanes: int) -> int:
        step = self._step(instr.attr.index, vector)
        if step == 1 or (instr.op == "load" and step == 0):
            return 2
        if instr.op == "load" and isinstance(step, int) and abs(step) <= DENSE_STRIDE:
            return 5
        return 3 * lanes

    def _step(self, index: Index, vector: Expr) -> Index | None:
        binds = [at for v in variables(index) if (at := binding_of(v)) is not None]
        return None if any(vector in self.loops[at] for at in binds) else stride(index, vector)
