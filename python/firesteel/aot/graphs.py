"""A `Program` in the form that AOTAutograd calls and stores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import runtime
from .._compat.aot.aot_autograd import CompiledGraph
from .._compat.aot.differentiable_backward import saved_tensors_are_lent
from .._compat.aot.missing_gradients import missing_gradients
from ..runtime.building import built
from ..runtime.prologue import WithPrologue
from ..runtime.training import saved_tensors_are_needed_again
from .derivatives.origin import Origin
from .keeping.ways import Ways
from .reach import Reach


class LeanBackward(NamedTuple):
    """What runs in a backward's place while certain outputs have no gradient."""

    program: runtime.Program
    outputs: int  # A bit for each.
    positions: tuple[int, ...]  # Of their gradients among the inputs. It takes None there.


class ProgramGraph(CompiledGraph):
    def __init__(
        self,
        program: runtime.Program,
        donated: frozenset[int],
        reach: Reach | None = None,
        lean: LeanBackward | None = None,
        ways: Ways | None = None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__()
        self.program = program
        self.donated = donated
        self.reach = reach
        self.lean = lean
        self.ways = ways
        self.origin = origin

    def __reduce__(self) -> tuple[object, ...]:
        parts = self.program, self.donated, self.reach, self.lean, self.ways, self.origin
        return ProgramGraph, parts

    def __copy__(self) -> "ProgramGraph":
        return self

    def load(self) -> None:
        self.program = built(self.program)
        self.run = runtime.load_replayed(self.program)
        if self.program.prologue:
            self.run = WithPrologue(self.run, self.program.prologue)
        if self.lean:
            self.lean = self.lean._replace(program=built(self.lean.program))
            self._run_lean = runtime.load_replayed(self.lean.program)
        # Made now, since that cannot be done while a CUDA graph is captured.
        self._gates = [
            (outputs, torch.full((), True, device=device), torch.full((), False, device=device))
            for outputs, device in (self.reach.gates if self.reach else ())
        ]

    def __call__(self, args: Any) -> Sequence[object]:
        if self.donated and (saved_tensors_are_needed_again() or saved_tensors_are_lent()):
            # The program overwrites these, and they may be read again.
            for position in self.donated:
                args[position] = args[position].clone()
        if not self._gates and not self.lean:
            return self.run(args)
        given = ~missing_gradients()
        args += [opened if outputs & given else shut for outputs, opened, shut in self._gates]
        if not self.lean or self.lean.outputs & given:
            return self.run(args)
        for position in self.lean.positions:
            args[position] = None
        return self._run_lean(args)
