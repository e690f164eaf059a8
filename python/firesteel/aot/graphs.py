"""A `Program` in the form that AOTAutograd calls and stores."""

from collections.abc import Sequence
from typing import Any

from .. import runtime
from .._compat.aot_autograd import CompiledGraph
from ..runtime.prologue import with_prologue
from ..runtime.training import saved_tensors_are_needed_again


class ProgramGraph(CompiledGraph):
    def __init__(self, program: runtime.Program, donated: frozenset[int]) -> None:
        super().__init__()
        self.program = program
        self.donated = donated

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramGraph, (self.program, self.donated)

    def __copy__(self) -> "ProgramGraph":
        return self

    def load(self) -> None:
        self.run = runtime.load_replayed(self.program)
        if self.program.prologue:
            self.run = with_prologue(self.run, self.program.prologue)

    def __call__(self, args: Any) -> Sequence[Any]:
        if self.donated and saved_tensors_are_needed_again():
            # The program overwrites these, and with `retain_graph` they will be read again.
            for position in self.donated:
                args[position] = args[position].clone()
        return self.run(args)
