"""The observer of a session: what it compiled, and each step that then ran."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from ..aot import CompiledBlock
from ..blocks import Instance
from ..blocks.places import Place
from ..ir.plan import Plan
from ..runtime import Program
from ..runtime.program import Step
from ..runtime.watching import Stepper, Watcher
from .costs import ProgramCosts, StepCosts, costs_of


@dataclass(frozen=True, slots=True)
class Event:
    place: Place
    program: Program
    step: Step
    costs: StepCosts
    seconds: float
    # Held by compiled code: this program's buffers, and the results of earlier ones that live on.
    memory: int


class Recording:
    def __init__(self) -> None:
        self.runs: list[list[Event]] = []
        # Those of the first call, with blocks numbered across its graphs.
        self.graphs: list[list[Instance]] = []
        self._is_first_call = True
        self._blocks: dict[int, tuple[int, CompiledBlock]] = {}
        self._costs: dict[int, tuple[ProgramCosts, Program]] = {}
        self._roles: set[str] = set()
        self._storages: set[int] = set()
        self._carried = 0
        self._depth = 0

    def start_run(self) -> None:
        self.runs.append([])
        self._roles.clear()

    def finish_compiling(self) -> None:
        self._is_first_call = False

    def awaits_backward(self) -> bool:
        return "forward" in self._roles and "backward" not in self._roles

    def compiled(
        self, program: Program, gm: GraphModule, plan: Plan, kernel_texts: dict[str, str]
    ) -> None:
        self._costs[id(program)] = costs_of(program, gm, plan, kernel_texts), program

    def cut(self, instances: list[tuple[Instance, CompiledBlock]]) -> None:
        if self._is_first_call:
            self.graphs.append([])
            for instance, block in instances:
                number, _ = self._blocks.setdefault(id(block), (len(self._blocks), block))
                self.graphs[-1].append(dataclasses.replace(instance, block=number))

    def watcher(self, place: Place) -> Watcher:
        return functools.partial(self._run, place)

    def _run(self, place: Place, program: Program, run: Stepper, args: list[Any]) -> Sequence[Any]:
        costs, _ = self._costs[id(program)]
        self._roles.add(program.role)

        def now() -> float:
            for device in costs.gpus:
                torch.cuda.synchronize(device)
            return time.perf_counter()

        @contextmanager
        def around(step: Step) -> Iterator[None]:
            own = costs.steps[step.position]
            memory, start = self._carried + own.bytes_held, now()
            yield
            self.runs[-1].append(Event(place, program, step, own, now() - start, memory))

        self._depth += 1
        try:
            results = run(args, around)
        finally:
            self._depth -= 1
        # The results of a branch or a loop are buffers of the program around it.
        for result, is_new in zip(results, costs.allocates if self._depth == 0 else ()):
            if is_new:
                self._carry(result.untyped_storage())
        return results

    def _carry(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self._carried += storage.nbytes()
            weakref.finalize(storage, self._drop, id(storage), storage.nbytes())

    def _drop(self, identity: int, size: int) -> None:
        self._storages.discard(identity)
        self._carried -= size
