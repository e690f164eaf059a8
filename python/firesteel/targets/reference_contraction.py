"""Runs a contraction that has formulas in the IR's interpreter."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir.contraction import origins_of
from ..ir.interpret import run_contraction
from ..ir.plan import Call, Contraction, Plan, Ref, reads, writes
from ..runtime.program import CompiledKernel


@dataclass(frozen=True)
class ReferenceContraction(CompiledKernel):
    step: Contraction
    names: tuple[str, ...]  # Of its arguments.

    def load(self) -> Callable[..., None]:
        return lambda *args: run_contraction(self.step, dict(zip(self.names, args, strict=True)))


def interpreted_call(plan: Plan, step: Contraction) -> Call:
    names = tuple(sorted(reads(step) | writes(step)))
    args = tuple([plan.buffers[n].view() if n in plan.buffers else Ref(n) for n in names])
    target, written = ReferenceContraction(step, names), frozenset(writes(step))
    return Call(target, args, {}, None, "library", step.op, written, True, origins_of(step))
