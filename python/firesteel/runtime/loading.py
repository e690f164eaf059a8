"""The step from a program, which is data, to a callable."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from .._compat.runtime import is_profiling, mark_boxed, profiler_range
from .._core import launch
from .program import Loadable, Program
from .replay import Boxed, Replayer
from .tensors import LAUNCHER_NAMES
from .watching import Stepper, current_watcher


def load(program: Program) -> Boxed:
    """The program as a function that takes one list, and empties it so that inputs die early."""
    names: dict[str, Any] = dict(LAUNCHER_NAMES)
    for name, value in program.constants.items():
        names[name] = _loaded(value)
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
    mark_boxed(call)
    return call


def load_replayed(program: Program) -> Boxed:
    """As `load`, but as a CUDA graph if the program allows that."""
    run, capture = load(program), program.capture
    if capture is None or capture.obstacle or program.is_always_watched:
        return run
    return Replayer(run, capture)


def _loaded(constant: object) -> object:
    if isinstance(constant, Program):  # A branch or the body of a loop.
        return load(constant)
    return constant.load() if isinstance(constant, Loadable) else constant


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
