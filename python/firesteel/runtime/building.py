"""Kernels that another thread is still building, so that tracing can go on meanwhile."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .program import CompiledKernel, Program


@dataclass(frozen=True, slots=True)
class UnbuiltKernel(CompiledKernel):
    wait: Callable[[], CompiledKernel]

    def load(self) -> Callable[..., None]:
        return self.wait().load()


def built(program: Program) -> Program:
    """Wait for a program's kernels. Only then is it data that can be stored."""
    constants = program.constants.items()
    ready = {name: x.wait() for name, x in constants if isinstance(x, UnbuiltKernel)}
    return replace(program, constants={**program.constants, **ready}) if ready else program
