"""Guards of our own."""

import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch._dynamo import guards
from torch._dynamo.source import GlobalStateSource
from torch._guards import GuardSource, Source, TracingContext

from ..global_state import flushes_denormals

_Result = TypeVar("_Result")

# What a check raises when an object is no longer built as it was.
_MISMATCHES = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# The frame computes what these name, after its guards have passed.
MADE_IN_FRAME = (
    GuardSource.BACKWARD_STATE,
    GuardSource.CONSTANT,
    GuardSource.EPHEMERAL,
    GuardSource.RANDOM_VALUE,
    GuardSource.SYNTHETIC_LOCAL,
    GuardSource.TEMP_LOCAL,
)


def guardable_input(node: fx.Node) -> tuple[Source, torch.Tensor] | None:
    """Where a guard finds a tensor input of Dynamo's own graph, and what it is in this call."""
    argument = node.meta.get("grapharg")
    if argument is None or argument.pass_arg_as_tensor or argument.source is None:
        return None
    if argument.source.guard_source in MADE_IN_FRAME:
        return None
    is_plain = type(argument.example) in (torch.Tensor, torch.nn.Parameter)
    return (argument.source, argument.example) if is_plain else None


class Interrupts:
    """Dynamo drops whatever a guard raises. This keeps a Ctrl-C for the thread that it struck."""

    def __init__(self) -> None:
        self._pending: dict[int, BaseException] = {}

    def keep(self, interrupt: BaseException) -> None:
        self._pending[threading.get_ident()] = interrupt

    def raise_pending(self) -> None:
        if self._pending and threading.get_ident() in self._pending:
            raise self._pending.pop(threading.get_ident())


class Checks:
    """Predicates on objects of the frame, all of which must hold for its code to run."""

    def __init__(self, interrupts: Interrupts, verdict_if_interrupted: bool = False) -> None:
        self._interrupts = interrupts
        self._verdict_if_interrupted = verdict_if_interrupted
        self._functions: dict[str, Callable[..., object]] = {}
        self._lines: list[str] = []
        self._values: dict[Hashable, str] = {}
        self._meanings: set[str] = set()

    def value(self, function: Callable[..., object], arguments: Sequence[str]) -> str:
        """The name of a result that is computed once for all the checks that take it."""
        key = function, *arguments
        if key not in self._values:
            self._values[key] = name = f"___value{len(self._values)}"
            self._lines.append(f"{name} = {self._call(function, arguments)}")
        return self._values[key]

    def add(
        self, about: Source, check: Callable[..., bool], arguments: Sequence[str], meaning: str
    ) -> None:
        """An argument is the name of a source, or of a `value`."""
        if not self._meanings:
            guards.install_guard(about.make_guard(self.builder()))
        self._lines.append(f"if not {self._call(check, arguments)}: return False")
        self._meanings.add(meaning)

    def _call(self, function: Callable[..., object], arguments: Sequence[str]) -> str:
        name = f"___function{len(self._functions)}"
        self._functions[name] = function
        return f"{name}({', '.join(arguments)})"

    def raising_first(self, run: Callable[..., _Result]) -> Callable[..., _Result]:
        """If they pass when interrupted, have `run` raise the interrupt before it does anything."""
        interrupts = self._interrupts

        def run_unless_interrupted(*args: object) -> _Result:
            interrupts.raise_pending()
            return run(*args)

        return run_unless_interrupted if self._verdict_if_interrupted else run

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_interrupts": None, "_values": {}}

    def adopt(self, interrupts: Interrupts, renamed: Callable[[str], str]) -> None:
        """Fit checks that were unpickled to this process, whose globals have other names."""
        self._interrupts = interrupts
        self._lines = [*map(renamed, self._lines)]

    def builder(self) -> Callable[..., None]:
        """Make the function with which Dynamo builds the guard."""

        def CHECKS_HOLD(builder: Any, guard: Any) -> None:
            scope = {**guards._get_closure_vars(), **self._functions, "G": builder.scope["G"]}
            exec("\n    ".join(["def check(L):", *self._lines, "return True"]), scope)
            check = interruptible(scope["check"], self._interrupts, self._verdict_if_interrupted)
            # At the root, because Dynamo skips a subtree of guards whose dicts have not changed.
            root = builder.guard_manager.root
            meaning = ", and ".join(sorted(self._meanings))  # Of several, each would be evaluated.
            root.add_epilogue_lambda_guard(check, [meaning], None)

        vars(CHECKS_HOLD)["checks"] = self
        return CHECKS_HOLD


def checks_of(builder: object) -> Checks | None:
    return getattr(builder, "checks", None)


def guard_flushed_denormals() -> None:
    """Guard code that was compiled while denormals are flushed, and has lost its tiny constants."""
    if flushes_denormals() and TracingContext.try_get() is not None:
        guards.install_guard(GlobalStateSource().make_guard(guard_denormals))


def guard_denormals(builder: guards.GuardBuilder, guard: object) -> None:
    builder.add_python_lambda_leaf_guard_to_root(
        ["___flushes_denormals()"],
        ["torch.set_flush_denormal is on"],
        closure_vars={"___flushes_denormals": flushes_denormals},
    )


def interruptible(
    check: Callable[[object], bool], interrupts: Interrupts, if_interrupted: bool = False
) -> Callable[[object], bool]:
    """Make a guard for a root. That checks under a lock, so one thread enters at a time."""
    verdicts = _verdicts(check, interrupts, if_interrupted)
    next(verdicts)
    return verdicts.send


def _verdicts(
    check: Callable[[object], bool], interrupts: Interrupts, if_interrupted: bool
) -> Generator[bool, object, None]:
    """A pending signal strikes as a frame is entered, when only a generator is inside a `try`."""
    verdict = False
    while True:
        try:
            while True:
                verdict = check((yield verdict))
        except GeneratorExit:
            return
        except _MISMATCHES:
            verdict = False
        except BaseException as interrupt:
            interrupts.keep(interrupt)
            verdict = if_interrupted
