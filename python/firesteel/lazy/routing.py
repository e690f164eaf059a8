"""Sends each call on a lazy tensor to whatever handles its op."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from .._compat.ops.operators import operator_name, schema_of
from .._compat.tensors import dispatch
from .._compat.tensors.dispatch import OpOverload
from .errors import Rejected, Unrecordable
from .fallback import fall_back, rehearse
from .manifest import Entry, read_manifest
from .nodes import PRIMITIVES, node_type
from .record import OpRecorder
from .shapes import Args, Kwargs
from .state import counts, lock, thread
from .tensor import LazyTensor

BUILT_IN = Path(__file__).with_name("ops.yaml")

Handler = Callable[[Args, Kwargs], object]


class Router:
    def __init__(self) -> None:
        self.entries: dict[OpOverload, Entry] = {}
        # An op's name, its handler, and whether it counts. By `id`, since its own hash is slow.
        self._routes: dict[int, tuple[str, Handler, bool]] = {}
        self.load(BUILT_IN)

    def load(self, path: str | os.PathLike[str]) -> None:
        with lock:
            entries = read_manifest(path, self.entries)
            for entry in entries.values():
                if entry.shape is not None:
                    torch.library.register_fake(entry.op, entry.shape)
            self.entries |= entries
            self._routes.clear()

    def route(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, handler, is_counted = self._routes.get(id(op)) or self._find(op)
        kwargs, forced = kwargs or {}, thread.forced
        if forced is not None and (not forced or name in forced):
            return fall_back(op, args, kwargs, "it was forced to")
        try:
            result = handler(args, kwargs)
        except Unrecordable as refusal:
            reason, looks_wrong = str(refusal), type(refusal) is Rejected
        else:
            if is_counted and not thread.is_nested:
                with lock:
                    counts.recorded[name] += 1
            return result
        if looks_wrong:
            rehearse(op, args, kwargs)
        return fall_back(op, args, kwargs, reason)

    def _find(self, op: OpOverload) -> tuple[str, Handler, bool]:
        handler = self._listed(op) or self._variant(op)
        is_counted = handler is not None
        if handler is None and dispatch.is_composite(op):
            # Autograd takes these apart, but not under `inference_mode`.
            handler = functools.partial(dispatch.run_composite, op)
        self._routes[id(op)] = route = (operator_name(op), handler or _unlisted, is_counted)
        return route

    def _listed(self, op: OpOverload) -> Handler | None:
        entry = self.entries.get(op)
        if entry is None or entry.function is None:
            return OpRecorder(op).record if entry else None
        if entry.section == "handwritten":
            return functools.partial(_by_hand, functools.partial(entry.function, op))
        record = OpRecorder(op).record
        function = functools.partial(entry.function, lambda *args, **kw: record(args, kw), op)
        return functools.partial(_by_hand, function)

    def _variant(self, op: OpOverload) -> Handler | None:
        """Record an in-place or `out=` op as the listed op with the same arguments."""
        schema = schema_of(op)
        namespace, name = schema.name.split("::")
        outs = [argument.name for argument in schema.arguments if argument.is_out]
        is_in_place = name.endswith("_") and dispatch.written_arguments(op) == {"self"}
        packet = getattr(getattr(torch.ops, namespace), name if outs else name[:-1], None)
        if packet is None or not (outs or is_in_place):
            return None
        for functional in (getattr(packet, overload) for overload in packet.overloads()):
            entry = self.entries.get(functional)
            if entry and entry.section == "generated" and _inputs(functional) == _inputs(op):
                recorder = OpRecorder(functional)
                if outs:
                    return functools.partial(recorder.into, outs)
                return recorder.in_place_view if functional.is_view else recorder.in_place
        return None


def _inputs(op: OpOverload) -> list[tuple[str, bool]]:
    return [(str(a.type), a.kwarg_only) for a in schema_of(op).arguments if not a.is_out]


def _unlisted(args: Args, kwargs: Kwargs) -> object:
    raise Unrecordable("no manifest lists it")


def _by_hand(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    was_nested, thread.is_nested = thread.is_nested, True
    try:
        return function(*args, **kwargs)
    finally:
        thread.is_nested = was_nested


router = Router()
LazyTensor.__torch_dispatch__ = router.route  # type: ignore[assignment]


def load_manifest(path: str | os.PathLike[str]) -> None:
    """Add the ops that this YAML file lists. If it has any problem, none is added."""
    router.load(path)


def describe_nodes() -> str:
    """List each node type on a line of its own, sorted."""
    entries = [entry for entry in router.entries.values() if entry.section != "handwritten"]
    lines = [node_type(entry.op).describe() for entry in entries]
    return "\n".join(sorted([*lines, *(f"primitive.{name}" for name in PRIMITIVES)]))


@contextmanager
def force_fallback(*ops: OpOverload | str) -> Iterator[None]:
    """In this thread, run these ops eagerly, or all of them if none is given."""
    names = frozenset(op if isinstance(op, str) else operator_name(op) for op in ops)
    for name in names:
        found: object = torch.ops
        for part in name.split("."):
            found = getattr(found, part, None)
        if not isinstance(found, OpOverload):
            raise ValueError(f"{name!r} is not an overload of an op, such as 'aten.add.Tensor'.")
    before = thread.forced
    thread.forced = names if before is None else before and names and before | names
    try:
        yield
    finally:
        thread.forced = before
