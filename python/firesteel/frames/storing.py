"""From the notes on a trace to an entry. What cannot be described raises `Undescribable`."""

import sys
import types
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from .._compat.dynamo.frames import PendingFrame
from .._compat.dynamo.loading import (
    Source,
    Sources,
    aliases_in,
    builtins_of,
    global_named,
    is_alias,
    links_of,
    stays_put,
)
from .._compat.dynamo.tracing_notes import TracingNotes
from .._compat.ops.operators import operator_path
from ..aot.call import CompiledCall, compiled_call_of
from ..runtime.program import OperatorName
from ..user_code.witness import Undescribable, Witness, is_pinned
from .entry import AddedGlobal, Conditions, FrameCode, Live, Preamble, entry_bytes
from .probes import Examiner, Probe, probes_of

if TYPE_CHECKING:
    from ..regions.template import LayerTrace


def entry_for(frame: PendingFrame, notes: TracingNotes, witness: Witness) -> bytes:
    output = notes.output
    assert output is not None
    if notes.obstacle is not None:
        raise Undescribable(notes.obstacle)
    # Python's and torch's own code only compares hashes, which differ between processes.
    for code in notes.hashing:
        if not is_pinned(code):
            raise Undescribable(f"{code.co_qualname} calls hash")
    call = _call_in(notes)
    stored_call = None if call is None else call.stored()
    read = {x: is_constant for x, is_constant in notes.sources.items() if _is_left(x, frame, notes)}
    probes = [*probes_of(output.guards, read), *(Probe("result", x) for x in notes.folded)]
    if call is not None:
        paths = (operator_path(x) for place in call.places for x in place.sites.targets)
        probes += [Probe("operator", OperatorName(path)) for path in dict.fromkeys(paths) if path]
        probes.append(Probe("memory", notes.graphs[0].sources, call.call.held))
    sources = Sources(frame.locals, frame.globals)
    answers = [*Examiner(sources, witness).answers(probes)]
    for code in output.inlined:
        if id(code) not in witness.codes and not is_pinned(code):
            raise Undescribable(
                f"nothing that it reads leads to {code.co_qualname}, which it calls"
            )

    layers: Mapping[str, LayerTrace] = getattr(output.kept, "by_global", {})
    live: dict[int, Hashable] = {id(x.code): ("code", at) for at, x in enumerate(notes.resumptions)}
    live |= {id(known.likeness.guard): ("check", name) for name, known in layers.items()}
    finder = _Finder(frame, notes, sources, [probe.subject for probe in probes])
    added = {
        name: AddedGlobal("layer", layers[name].recipe) if name in layers else finder.recipe(name)
        for name in output.installed
    }
    imports = {alias: name for alias, name in output.imports.items() if alias not in added}
    imports |= aliases_in(read, frame)
    if any(frame.globals.get(alias) is not sys.modules.get(x) for alias, x in imports.items()):
        raise Undescribable("it calls into a module that is not imported under its name")
    checks = {name: witness.member(known.likeness.text) for name, known in layers.items()}
    staying = [x for x in output.guards.layouts if links_of(x) and stays_put(sources.value(x))]
    payload = entry_bytes(
        Preamble(notes.sizes, imports, added, checks),
        Conditions(probes, answers),
        [resumption.arguments for resumption in notes.resumptions],
        FrameCode(output.bytecode, output.guards, stored_call, output.disables_subclasses, staying),
        Live(live, finder.sources_at(notes.addresses)),
    )
    if any(spelling in payload for x in notes.addresses for spelling in _spellings(x)):
        raise Undescribable("it keeps the result of id")
    return payload


def _spellings(address: int) -> tuple[bytes, ...]:
    """Spell an address as a pickle, machine code or a string would."""
    packed = address.to_bytes(8, "little").rstrip(b"\0")
    return packed, b"%d" % address, b"%x" % address


def _call_in(notes: TracingNotes) -> CompiledCall | None:
    if not notes.graphs:
        return None
    call = compiled_call_of(notes.graphs[0].run)
    if call is None or len(notes.graphs) > 1:
        raise Undescribable("its graph has DTensors or streams, or is split for DDP")
    return call


def _is_left(source: Source, frame: PendingFrame, notes: TracingNotes) -> bool:
    """Whether another process can follow it, which it cannot from an earlier attempt's global."""
    name = global_named(links[0]) if (links := links_of(source)) else None
    if name is None or name in notes.first_globals or is_alias(name):
        return True
    if name in frame.globals:
        return notes.output is not None and name in notes.output.installed
    return not name.startswith("_")  # A user's global that was looked for and is not there.


class _Finder:
    """Works out how another process comes by the objects that the compiled frame refers to."""

    def __init__(
        self,
        frame: PendingFrame,
        notes: TracingNotes,
        sources: Sources,
        subjects: list[object],
    ) -> None:
        self._frame = frame
        self._sources = sources
        self._subjects = subjects
        self._resumed = {id(x.code): at for at, x in enumerate(notes.resumptions)}

    def recipe(self, name: str) -> AddedGlobal:
        value = self._frame.globals[name]
        if value is builtins_of(self._frame):
            return AddedGlobal("builtins")
        if name.startswith("__compiled_fn"):
            return AddedGlobal("graph")
        if id(value) in self._resumed:
            return AddedGlobal("code", self._resumed[id(value)])
        if isinstance(value, types.FunctionType) and name.startswith("__resume_at"):
            if id(value.__code__) in self._resumed:
                return AddedGlobal("function", self._resumed[id(value.__code__)])
            for cell in value.__closure__ or ():
                if id(cell.cell_contents) in self._resumed:
                    return AddedGlobal("factory", self._resumed[id(cell.cell_contents)])
        for source, found in self._found():
            is_scope = type(found) is types.FunctionType and found.__globals__ is value
            if (found is value or is_scope) and global_named(links_of(source)[0]) != name:
                return AddedGlobal("scope" if is_scope else "found", source)
        raise Undescribable(f"Dynamo keeps a {type(value).__name__} for it, as {name}")

    def sources_at(self, addresses: set[int]) -> dict[int, Source]:
        found = reversed([*self._found()]) if addresses else ()
        return {id(value): source for source, value in found if id(value) in addresses}

    def _found(self) -> Iterator[tuple[Source, object]]:
        for source in self._subjects:
            if isinstance(source, Source):
                with suppress(Exception):  # Some were absent when they were read.
                    yield source, self._sources.value(source)
