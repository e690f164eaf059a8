"""A `Program` in the form that AOTAutograd calls and stores."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import runtime
from .._compat.aot.aot_autograd import CompiledGraph
from .._compat.aot.missing_gradients import missing_gradients
from ..runtime.prologue import with_prologue
from ..runtime.training import saved_tensors_are_needed_again
from .reach import Reach


class ProgramGraph(CompiledGraph):
    def __init__(
        self, program: runtime.Program, donated: frozenset[int], reach: Reach | None = None
    ) -> None:
        super().__init__()
        self.program = program
        self.donated = donated
        self.reach = reach

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramGraph, (self.program, self.donated, self.reach)

    def __copy__(self) -> "ProgramGraph":
        return self

    def load(self) -> None:
        self.run = runtime.load_replayed(self.program)
        if self.program.prologue:
            self.run = with_prologue(self.run, self.program.prologue)
        # Made now, since that cannot be done while a CUDA graph is captured.
        self._gates = [
            (outputs, torch.full((), True, device=device), torch.full((), False, device=device))
            for outputs, device in (self.reach.gates if self.reach else ())
        ]

    def __call__(self, args: Any) -> Sequence[Any]:
        if self.donated and saved_tensors_are_needed_again():
            # The program overwrites these, and with `retain_graph` they will be read again.
            for position in self.donated:
                args[position] = args[position].clone()
        if self._gates:
            given = ~missing_gradients()
            args += [opened if outputs & given else shut for outputs, opened, shut in self._gates]
        return self.run(args)
