"""The observer of a session: what it compiled, and each step that then ran."""

import copy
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

from .._compat.tensors.examples import storage_of
from ..aot import CompiledBlock
from ..blocks.instances import Instance
from ..ir.plan import Plan
from ..profiling.places import Place
from ..runtime import Program
from ..runtime.program import Step
from ..runtime.watching import Stepper, Watcher
from .costs import ProgramCosts, StepCosts, costs_of
from .findings import Saved
from .halves import Producer

_REPEATS = 3


@dataclass(frozen=True, slots=True)
class Event:
    place: Place
    program: Program
    step: Step
    costs: StepCosts
    seconds: float
    # Held by compiled code: this program's buffers, and the results of earlier ones that live on.
    memory: int
    recomputed: tuple[str, ...]  # Those of the step's nodes that belong to forward.


class Observations:
    def __init__(self) -> None:
        self.events: list[Event] = []
        # With blocks numbered across the graphs.
        self.graphs: list[list[Instance]] = []
        self.saved: list[Saved] = []
        # Spent in running programs and in timing them.
        self.seconds = 0.0
        self._blocks: dict[int, tuple[int, CompiledBlock]] = {}
        self._costs: dict[int, tuple[ProgramCosts, Program]] = {}
        self._roles: set[str] = set()
        # By the identity of each storage that a program has returned: what filled it, until it is
        # listed as saved.
        self._storages: dict[int, Saved | None] = {}
        self._carried = 0
        # The programs that are running, outermost first, with what is held around each.
        self._running: list[tuple[ProgramCosts, int]] = []

    def awaits_backward(self) -> bool:
        return "forward" in self._roles and "backward" not in self._roles

    def compiled(
        self, program: Program, gm: GraphModule, plan: Plan, kernel_texts: dict[str, str]
    ) -> None:
        self._costs[id(program)] = costs_of(program, gm, plan, kernel_texts), program

    def cut(self, instances: list[tuple[Instance, CompiledBlock]]) -> None:
        self.graphs.append([])
        for instance, block in instances:
            number, _ = self._blocks.setdefault(id(block), (len(self._blocks), block))
            self.graphs[-1].append(dataclasses.replace(instance, block=number))

    def watcher(self, place: Place) -> Watcher:
        return functools.partial(self._run, place)

    def _run(
        self, place: Place, program: Program, run: Stepper, args: list[object]
    ) -> Sequence[object]:
        if self._running:  # The results of a branch or a loop are buffers of the program around it.
            return self._time(place, program, run, args)
        start, first = time.perf_counter(), len(self.events)
        self._roles.add(program.role)
        copies = _copied(args)
        results = self._time(place, program, run, args)
        events = self.events[first:]
        del self.events[first:]
        if all(map(_has_no_outside_effect, events)) and not any(map(_has_state, copies)):
            for _ in range(_REPEATS):
                events = _quicker(events, self._repeat(place, program, run, _copied(copies)))
        self.events += events
        self._note_results(place, program, results)
        self.seconds += time.perf_counter() - start
        return results

    def _note_results(self, place: Place, program: Program, results: Sequence[Any]) -> None:
        costs, _ = self._costs[id(program)]
        for at, producer in costs.half.producers.items():
            if costs.allocates[at]:
                self._carry(results[at], _module_of(place, program, producer), producer.op)
            if at in costs.half.saved and storage_of(results[at]) is not None:
                identity = id(results[at].untyped_storage())
                if saved := self._storages.get(identity):
                    self.saved.append(saved)
                    self._storages[identity] = None

    def _repeat(
        self, place: Place, program: Program, run: Stepper, args: list[object]
    ) -> list[Event]:
        """Run a program again, since a first launch is slow. None of the user's code does."""
        first, gpus = len(self.events), self._costs[id(program)][0].gpus
        with torch.random.fork_rng(devices=gpus):
            self._time(place, program, run, args)
        events = self.events[first:]
        del self.events[first:]
        return events

    def _time(
        self, place: Place, program: Program, run: Stepper, args: list[object]
    ) -> Sequence[object]:
        costs, _ = self._costs[id(program)]

        outside = 0
        if self._running:
            outer, outside = self._running[-1]
            outside += outer.held_around.get(id(program), 0)

        def now() -> float:
            for device in costs.gpus:
                torch.cuda.synchronize(device)
            return time.perf_counter()

        @contextmanager
        def around(step: Step) -> Iterator[None]:
            own = costs.steps[step.position]
            memory, start = self._carried + outside + own.bytes_held, now()
            yield
            seconds = now() - start
            again = tuple(node for node in step.nodes if node in costs.half.recomputed)
            self.events.append(Event(place, program, step, own, seconds, memory, again))

        self._running.append((costs, outside))
        try:
            return run(args, around)
        finally:
            self._running.pop()

    def _carry(self, result: torch.Tensor, module: str, op: str) -> None:
        if id(storage := result.untyped_storage()) not in self._storages:
            kind = str(result.dtype).removeprefix("torch."), tuple(result.shape)
            self._storages[id(storage)] = Saved(module, op, *kind, storage.nbytes())
            self._carried += storage.nbytes()
            weakref.finalize(storage, self._drop, id(storage), storage.nbytes())

    def _drop(self, identity: int, size: int) -> None:
        del self._storages[identity]
        self._carried -= size


def _module_of(place: Place, program: Program, producer: Producer) -> str:
    with_producer = dataclasses.replace(program, nodes={"": producer})
    origin = place.origins(with_producer, Step("", 0, 0, ("",))).get("")
    return place.module if origin is None else origin.module


def _copied(args: list[object]) -> list[object]:
    """Copy tensors with the same strides and offsets, and sharing memory as they do."""
    memo: dict[int, object] = {}
    detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
    return [copy.deepcopy(x, memo) if isinstance(x, torch.Tensor) else x for x in detached]


def _has_state(argument: object) -> bool:
    return not isinstance(argument, torch.Tensor | int | float | None)


def _has_no_outside_effect(event: Event) -> bool:
    if event.costs.kind != "fallback":
        return event.costs.kind in ("kernel", "library")
    name = event.step.name
    return name.startswith(("aten.", "prims.")) and not name.startswith("aten._print")


def _quicker(events: list[Event], again: list[Event]) -> list[Event]:
    if [event.step for event in events] != [event.step for event in again]:
        return events
    pairs = zip(events, again)
    return [dataclasses.replace(a, seconds=min(a.seconds, b.seconds)) for a, b in pairs]
