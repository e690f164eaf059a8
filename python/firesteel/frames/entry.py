"""A compiled frame as data, and as the bytes of an entry in the disk cache."""

import enum
import functools
import io
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, Literal, NamedTuple

from .._compat.dynamo.loading import Source, fresh_names, global_named, global_source, source_parts
from .._compat.dynamo.seen_sizes import SeenSizes
from .._compat.dynamo.stored_guards import StoredGuards
from ..aot.call import StoredCall
from ..aot.entries import Pickler
from ..user_code.witness import Undescribable
from .probes import Probe

# Instances of any other class have an identity, which a copy would lack.
_PLAIN_HOMES = ("builtins", "torch", "firesteel")
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, functools.partial)


class AddedGlobal(NamedTuple):
    """Says how to make a global that Dynamo added for the frame."""

    kind: Literal["builtins", "graph", "layer", "found", "scope", "code", "function", "factory"]
    # For a layer its recipe; for what is found, or is a function's scope, a source; for the rest
    # the number of a resumption.
    detail: Any = None


class Preamble(NamedTuple):
    """What it takes to ask a stored frame's questions."""

    sizes: SeenSizes
    imports: dict[str, str]
    added: dict[str, AddedGlobal]
    # Each layer's check, as it was written.
    checks: dict[str, str]


class Conditions(NamedTuple):
    probes: list[Probe]
    answers: list[str]


class FrameCode(NamedTuple):
    """What runs the frame. It refers to live objects, so it is read once the conditions hold."""

    bytecode: types.CodeType
    guards: StoredGuards
    call: StoredCall | None
    disables_subclasses: bool
    # The tensors that tracing marked as staying where they are.
    staying: list[Source]


class Live(NamedTuple):
    """Names what a reader makes for itself, so that an entry holds only the name."""

    # By `id`: the code after each graph break, and each layer's check.
    objects: Mapping[int, Hashable]
    # For each result of `id`, where the object is.
    addresses: Mapping[int, Source]


def entry_bytes(
    preamble: Preamble,
    conditions: Conditions,
    resumptions: list[tuple[object, ...]],
    contents: FrameCode,
    live: Live,
) -> bytes:
    stream = io.BytesIO()
    for part in (list(preamble.added), preamble, conditions, resumptions, contents):
        _Pickler(stream, preamble.added, live).dump(part)
    return stream.getvalue()


class EntryReader:
    """Reads an entry part by part, and gives its added globals new names."""

    def __init__(self, payload: bytes, find: Callable[[Source], object]) -> None:
        self._stream = io.BytesIO(payload)
        self._find = find
        self.names = fresh_names(pickle.load(self._stream))
        self.objects: dict[Hashable, object] = {}

    def next_part(self) -> Any:
        class Unpickler(pickle.Unpickler):
            persistent_load = self._live

        return Unpickler(self._stream).load()

    def _live(self, name: tuple[str, Any]) -> object:
        if name[0] == "global":
            return global_source(self.names[name[1]])
        return id(self._find(name[1])) if name[0] == "address" else self.objects[name]


class _Pickler(Pickler):
    def __init__(self, stream: io.BytesIO, added: Container[object], live: Live) -> None:
        super().__init__(stream)
        self._added = added
        self._live = live

    def persistent_id(self, value: object) -> Hashable | None:
        if type(value) is int:
            return (
                ("address", self._live.addresses[value]) if value in self._live.addresses else None
            )
        if (name := global_named(value)) in self._added:
            return "global", name
        return self._live.objects.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Source):
            return source_parts(value)
        if isinstance(value, types.CodeType):
            # `marshal` refuses some of Dynamo's constants.
            return _code_with, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, types.BuiltinFunctionType) and (name := _name_in_module(value)):
            # Left alone, pickle would take along the record that pybind11 binds it to.
            return pkgutil.resolve_name, (name,)
        home = type(value).__module__.partition(".")[0]
        is_plain = home in _PLAIN_HOMES and type(value) is not object and not hasattr(value, "grad")
        if not is_plain and not isinstance(value, _BY_NAME):
            raise Undescribable(f"its code holds a {type(value).__name__}")
        return super().reducer_override(value)


def _name_in_module(function: types.BuiltinFunctionType) -> str | None:
    module, name = function.__module__, function.__name__
    is_there = getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if is_there else None


def _code_with(marshalled: bytes, constants: tuple[object, ...]) -> types.CodeType:
    return marshal.loads(marshalled).replace(co_consts=constants)
