"""Turns a program, which is data, into a callable."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from .._compat.runtime import is_profiling, mark_boxed, profiler_range
from .._core.launch import Runner
from .native import runner_for
from .program import Loadable, Program
from .replay import Boxed, Replayer
from .watching import Around, Stepper, current_watcher

_RUNNER = "firesteel_runner"


def load(program: Program, is_frozen: bool = False) -> Boxed:
    """Makes a function that takes one list of inputs, and empties it so that they die early."""
    return _Loaded(program, is_frozen).function()


def load_unwatched(program: Program, is_frozen: bool) -> Boxed:
    """Loads a program that only calls others, and so has no step of its own to watch."""
    return _Loaded(program, is_frozen).plain


def runner_of(run: Boxed) -> Runner | None:
    """Gives what does all that a loaded program does, as long as no profiler is on."""
    return getattr(run, _RUNNER, None)


def load_replayed(program: Program) -> Boxed:
    """Loads a program to run as a CUDA graph, if it allows that."""
    run, capture = load(program), program.capture
    if capture is None or capture.obstacle or program.is_always_watched:
        return run
    return Replayer(run, capture)


class _Loaded:
    def __init__(self, program: Program, is_frozen: bool = False) -> None:
        self._program, self._is_frozen = program, is_frozen or bool(program.prologue)
        self._constants = {name: _loaded(value) for name, value in program.constants.items()}
        self.plain = self._runner(lambda nested: nested.plain)

    def function(self) -> Boxed:
        program, plain = self._program, self.plain

        def watched(args: list[object]) -> Sequence[object]:
            return (current_watcher() or _without_a_place)(program, self._step_by_step, args)

        def unwatched(args: list[object]) -> Sequence[object]:
            return watched(args) if is_profiling() else plain(args)

        setattr(unwatched, _RUNNER, plain)
        call = watched if program.is_always_watched else unwatched
        mark_boxed(call)
        return call

    def _step_by_step(self, args: list[object], around: Around) -> Sequence[object]:
        return self._watched(args, lambda number: around(self._program.steps[number]))

    @functools.cached_property
    def _watched(self) -> Runner:
        return self._runner(_Loaded.function)

    def _runner(self, callable_of: Callable[["_Loaded"], object]) -> Runner:
        constants = {
            name: callable_of(value) if isinstance(value, _Loaded) else value
            for name, value in self._constants.items()
        }
        return runner_for(self._program, constants, self._is_frozen)


def _loaded(constant: object) -> object:
    if isinstance(constant, Program):  # A block, a branch or the body of a loop.
        return _Loaded(constant)
    return constant.load() if isinstance(constant, Loadable) else constant


def _without_a_place(program: Program, run: Stepper, args: list[object]) -> Sequence[object]:
    """Watches for the profiler alone, as when it starts between a forward and its backward."""
    return run(args, lambda step: profiler_range(step.name) if is_profiling() else nullcontext())
