"""From an entry to code that Dynamo runs, if the frame is as it was when that was stored."""

import importlib
import sys
import types
from collections.abc import Callable

from .._compat.dynamo import loading
from .._compat.dynamo.frames import PendingFrame, Verdict
from .._compat.dynamo.guards import Interrupts
from .._compat.dynamo.stored_guards import built_guards
from ..context.session import Session
from ..user_code.witness import Witness
from .entry import AddedGlobal, Conditions, EntryReader, FrameCode, Preamble
from .probes import Examiner


class Differs(Exception):
    """An entry is for another program. The message says how that differs."""


class Candidate:
    """A stored frame with the right key."""

    def __init__(self, frame: PendingFrame, payload: bytes, witness: Witness) -> None:
        self._frame = frame
        self._witness = witness
        self._globals = _Globals(self._global)
        self._sources = loading.Sources(frame.locals, self._globals)
        self._reader = EntryReader(payload, self._sources.value)
        self._old_names = {new: old for old, new in self._reader.names.items()}
        self.preamble: Preamble = self._reader.next_part()

    def check(self) -> None:
        if not self.preamble.sizes.fit(self._frame):
            raise Differs("it was compiled for fixed sizes, which have changed since")
        conditions: Conditions = self._reader.next_part()
        answers = Examiner(self._sources, self._witness).answers(conditions.probes)
        for probe, stored, answer in zip(conditions.probes, conditions.answers, answers):
            if answer != stored:
                raise Differs(f"{probe} was {stored} and is {answer}")

    def load(self, interrupts: Interrupts, session: Session) -> Verdict:
        """Have Dynamo guard what has passed `check` and, if those guards hold, load its code."""
        frame, reader, names = self._frame, self._reader, self._reader.names
        recipes = {names[name]: recipe for name, recipe in self.preamble.added.items()}
        found = {name: self._globals[name] for name, x in recipes.items() if x.kind in _FOUND}
        resumed = [loading.resumed_code(frame, arguments) for arguments in reader.next_part()]
        reader.objects.update({("code", at): code for at, code in enumerate(resumed)})
        contents: FrameCode = reader.next_part()
        guards = contents.guards._replace(on_sizes=[*map(self._renamed, contents.guards.on_sizes)])
        for checks in guards.checks():
            checks.adopt(interrupts, self._renamed)
        frame.globals.update({alias: self._globals[alias] for alias in self.preamble.imports})
        with loading.Installation(frame) as installation:
            for name, value in found.items():
                installation.add(name, value)
            builtins = next((name for name, x in recipes.items() if x.kind == "builtins"), None)
            if (manager := built_guards(guards, frame, builtins)) is None:
                raise Differs(
                    "its guards fail, as for other sizes or for layers that are not alike"
                )
            for name, (kind, number) in recipes.items():
                if kind == "graph":
                    installation.add(name, _graph(contents, session))
                elif kind not in _FOUND:
                    installation.add(name, _resumption(kind, resumed[number], frame, name))
            self.preamble.sizes.tell_dynamo(frame)
            for source in contents.staying:
                loading.mark_as_staying_put(self._sources.value(source))
            code = contents.bytecode.replace(
                co_names=tuple(names.get(name, name) for name in contents.bytecode.co_names),
                co_name=frame.code.co_name,
                co_qualname=frame.code.co_qualname,
            )
            return installation.accept(code, manager)

    def _renamed(self, text: str) -> str:
        for old, new in self._reader.names.items():
            text = text.replace(f"G[{old!r}]", f"G[{new!r}]")
        return text

    def _global(self, name: str) -> object:
        """Give a global as the frame will have it. A stand-in is made only once it is asked for."""
        if name in self.preamble.imports:
            return _module(self.preamble.imports[name])
        if name not in self._old_names:
            return self._frame.globals[name]
        return self._make(self._old_names[name], self.preamble.added[self._old_names[name]])

    def _make(self, old_name: str, recipe: AddedGlobal) -> object:
        kind, detail = recipe
        if kind == "builtins":
            return loading.builtins_of(self._frame)
        if kind != "layer":
            found = self._sources.value(detail)
            return found.__globals__ if kind == "scope" else found
        stand_in, likeness = detail.follow(self._sources.value(detail.source))
        if self._witness.member(likeness.text) != self.preamble.checks[old_name]:
            raise Differs(f"{detail.source.name} is built otherwise, or has other attributes")
        self._reader.objects["check", old_name] = likeness.guard
        return stand_in


_FOUND = ("builtins", "layer", "found", "scope")


class _Globals(dict[str, object]):
    def __init__(self, find: Callable[[str], object]) -> None:
        self._find = find

    def __missing__(self, name: str) -> object:
        self[name] = value = self._find(name)
        return value


def _module(name: str) -> types.ModuleType:
    """Tracing imports some modules of a library. Another program's own are not run."""
    if name not in sys.modules and name.partition(".")[0] not in (
        *sys.modules,
        *sys.stdlib_module_names,
    ):
        raise Differs(f"{name} is not imported")
    return sys.modules.get(name) or importlib.import_module(name)


def _graph(contents: FrameCode, session: Session) -> Callable[..., object]:
    if contents.call is None:  # Dynamo calls no backend for a graph that does nothing.
        return lambda *args: ()
    run = contents.call.load(session).load()
    for checks in contents.guards.checks():
        run = checks.raising_first(run)
    session.recorder.add(graphs=1, blocks=len(contents.call.call.uses))
    return loading.shielded(run, contents.disables_subclasses)


def _resumption(kind: str, code: types.CodeType, frame: PendingFrame, name: str) -> object:
    def function(closure: tuple[types.CellType, ...] | None) -> types.FunctionType:
        return types.FunctionType(code, frame.globals, name, None, closure)

    return code if kind == "code" else function if kind == "factory" else function(None)
