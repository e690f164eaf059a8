"""A compiled graph as picklable data, and the step from that data to a callable."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._compat.runtime import is_profiling, profiler_range
from .._core import launch
from .prologue import Recipe
from .replay import Capture, Replayer
from .tensors import LAUNCHER_NAMES
from .watching import Step, Stepper, current_watcher

Boxed = Callable[[list[Any]], Sequence[Any]]


class Loadable(ABC):
    """Picklable data that stands for something that is not: machine code, or an operator."""

    @abstractmethod
    def load(self) -> Any: ...


class CompiledKernel(Loadable):
    """Loads as a function of the kernel's tensors, then its integers, then its floats."""


@dataclass(frozen=True)
class OperatorName(Loadable):
    path: tuple[str, ...]  # Below `torch.ops`.

    def load(self) -> Any:
        return functools.reduce(getattr, self.path, torch.ops)


# A kernel's argument: the number of one of its sequence's, or None, and a constant to add. The
# arena's address comes after the sequence's arguments.
Word = tuple[int | None, int]


class KernelSequence(NamedTuple):
    """CPU kernels that one call launches."""

    arity: tuple[int, int, int]  # How many tensors, integers and floats it takes.
    kernels: tuple[tuple[str, tuple[Word, ...]], ...]  # Each is named among a program's constants.
    arena_bytes: int


@dataclass(frozen=True)
class Program(Loadable):
    source: str  # Python that defines `run(args)`.
    constants: Mapping[str, object]  # The globals of `source`, its kernels among them.
    kernel_count: int = 0
    fallback_ops: Mapping[str, int] = field(default_factory=dict)
    library_ops: Mapping[str, int] = field(default_factory=dict)
    sequences: Mapping[str, KernelSequence] = field(default_factory=dict)  # More globals.
    capture: Capture | None = None  # In the modes that use CUDA graphs, for a program on a GPU.
    # With frozen weights: the recipes whose results it takes after its other inputs.
    prologue: tuple[Recipe, ...] = ()
    # The rest is for watchers. It holds no source line: those belong to a block's instances.
    role: str = "inference"
    steps: tuple[Step, ...] = ()
    # Of each node of a step: its op, and the number of the block's operation that caused it.
    nodes: Mapping[str, tuple[str, int | None]] = field(default_factory=dict)
    is_always_watched: bool = False  # Otherwise, only while the profiler is on.

    def load(self) -> Boxed:
        return load(self)


def load(program: Program) -> Boxed:
    """The program as a function that takes one list, and empties it so that inputs die early."""
    names: dict[str, Any] = dict(LAUNCHER_NAMES)
    for name, value in program.constants.items():
        names[name] = value.load() if isinstance(value, Loadable) else value
    for name, (arity, kernels, _) in program.sequences.items():
        names[name] = launch.Sequence(arity, [(names[kernel], words) for kernel, words in kernels])

    def define(source: str) -> Any:
        exec(compile(source, "<firesteel launcher>", "exec"), names)
        # Left among its own globals, the function would keep its constants alive in a cycle.
        return names.pop("run")

    plain: Boxed = define(program.source)
    stepper: Stepper | None = None

    def watched(args: list[Any]) -> Sequence[Any]:
        nonlocal stepper
        if stepper is None:
            names["watched_steps"] = program.steps
            stepper = define(_stepwise(program))
        return (current_watcher() or _without_a_place)(program, stepper, args)

    def unwatched(args: list[Any]) -> Sequence[Any]:
        return watched(args) if is_profiling() else plain(args)

    call = watched if program.is_always_watched else unwatched
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def load_replayed(program: Program) -> Boxed:
    """As `load`, but as a CUDA graph if the program allows that."""
    run, capture = load(program), program.capture
    if capture is None or capture.obstacle or program.is_always_watched:
        return run
    return Replayer(run, capture)


def _stepwise(program: Program) -> str:
    lines = program.source.split("\n")
    lines[0] = "def run(args, around):"
    for line, group in itertools.groupby(enumerate(program.steps), lambda pair: pair[1].line):
        numbers, text = [number for number, _ in group], lines[line].lstrip()
        name, _, rest = text.partition("(")
        if sequence := program.sequences.get(name):
            # As a tensor, the arena outlives a step, and the profiler counts it.
            stepwise = [f"arena = empty_cpu(({sequence.arena_bytes},), (1,), torch.uint8)"]
            for at, number in enumerate(numbers):
                stepwise.append(_watched_line(number, f"{name}.step({at}, arena, {rest}"))
            stepwise.append("del arena")
        else:
            stepwise = [_watched_line(numbers[0], text)]
        lines[line] = "\n".join(f"    {each}" for each in stepwise)
    return "\n".join(lines)


def _watched_line(number: int, call: str) -> str:
    return f"with around(watched_steps[{number}]): {call}"


def _without_a_place(program: Program, run: Stepper, args: list[Any]) -> Sequence[Any]:
    """As when the profiler starts between a forward and its backward."""
    return run(args, lambda step: profiler_range(step.name) if is_profiling() else nullcontext())
