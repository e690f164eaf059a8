"""Guards of our own."""

from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

from torch._dynamo import guards

from .dynamo_calls import Variable

# What a check raises when an object is no longer built as it was.
_MISMATCHES = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Checks:
    """Predicates on objects of the frame, all of which must hold for its code to run."""

    def __init__(self, on_interrupt: Callable[[BaseException], None]) -> None:
        """Dynamo drops whatever a guard raises, so a Ctrl-C goes to `on_interrupt`."""
        self._on_interrupt = on_interrupt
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
        self, about: Variable, check: Callable[..., bool], arguments: Sequence[str], meaning: str
    ) -> None:
        """An argument is the name of a source, or of a `value`."""
        if not self._meanings:
            guards.install_guard(about.source.make_guard(self._builder()))
        self._lines.append(f"if not {self._call(check, arguments)}: return False")
        self._meanings.add(meaning)

    def _call(self, function: Callable[..., object], arguments: Sequence[str]) -> str:
        name = f"___function{len(self._functions)}"
        self._functions[name] = function
        return f"{name}({', '.join(arguments)})"

    def _builder(self) -> Callable[..., None]:
        def LAYERS_MATCH(builder: Any, guard: Any) -> None:
            scope = {**guards._get_closure_vars(), **self._functions, "G": builder.scope["G"]}
            exec("\n    ".join(["def check(L):", *self._lines, "return True"]), scope)
            verdicts = _verdicts(scope["check"], self._on_interrupt)
            next(verdicts)
            # At the root, because Dynamo skips a subtree of guards whose dicts have not changed.
            # The root holds a lock while it checks, so one thread at a time enters the generator.
            root = builder.guard_manager.root
            meaning = ", and ".join(sorted(self._meanings))  # Of several, each would be evaluated.
            root.add_epilogue_lambda_guard(verdicts.send, [meaning], None)

        return LAYERS_MATCH


def _verdicts(
    check: Callable[[object], bool], on_interrupt: Callable[[BaseException], None]
) -> Generator[bool, object, None]:
    """A pending signal strikes as a frame is entered, when only a generator is inside a `try`."""
    while True:
        verdict = False
        try:
            while True:
                verdict = check((yield verdict))
        except GeneratorExit:
            return
        except _MISMATCHES:
            pass
        except BaseException as interrupt:
            on_interrupt(interrupt)
