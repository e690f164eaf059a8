"""A call's arguments and results, taken apart into graph values and a hashable form."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._compat.dynamo.trace import Trace
from .._compat.dynamo.variables import Variable
from .._compat.tensors.examples import example_of
from . import kv_cache


class CannotShare(Exception):
    """These layers need a trace each. The message says why."""


@dataclass(frozen=True, slots=True)
class Leaf:
    """A tensor or a symbolic integer, by its position among the call's graph values."""

    position: int


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any = field(compare=False)
    spelling: str  # Tells 1 from True and 0.0 from -0.0.


@dataclass(frozen=True, slots=True)
class Built:
    """A container or an object, made anew from its contents."""

    cls: type
    keys: tuple[Hashable, ...]
    items: tuple["Form", ...]


@dataclass(frozen=True, slots=True)
class Identity:
    """Something with an identity, by its position among those of the call."""

    position: int


Form = Leaf | Constant | Built | Identity


def _constant(value: object) -> Constant:
    return Constant(value, f"{type(value).__name__} {value!r}")


def _built(cls: type, contents: dict[Any, Form]) -> Built:
    return Built(cls, tuple(contents), tuple(contents.values()))


def _is_named_tuple(cls: type | None) -> bool:
    return cls is not None and issubclass(cls, tuple) and hasattr(cls, "_fields")


class Values:
    """What a call is given.

    `refs` are the lists, dicts, caches and other objects, inner ones first. `states` has the
    contents of each, or the `id` of one that is passed on as it is.
    """

    def __init__(self, trace: Trace, slot: int | None = None) -> None:
        self.trace = trace
        self.slot = slot
        self.leaves: list[Variable] = []
        self.refs: list[Variable] = []
        self.states: list[Built | int] = []
        # How many slots every cache is known to have, and the slots that were only just made.
        self.slot_counts: list[int | None] = []
        self.new_slots: list[int] = []
        self._forms: dict[int, Form] = {}
        # The refs that are a cache or a part of one. Only these may be written to.
        self._in_cache: set[int] = set()

    def take(self, variable: Variable, result: bool = False) -> Form:
        """Add a value. The new parts of a `result` must be ones that can be made again."""
        trace = self.trace
        variable = variable.realize()
        if (value := trace.graph_value(variable)) is not None:
            if id(value) not in self._forms:
                self._forms[id(value)] = Leaf(len(self.leaves))
                self.leaves.append(variable)
            return self._forms[id(value)]
        if trace.is_constant(variable):
            return _constant(variable.as_python_constant())
        if id(variable) in self._forms:
            return self._forms[id(variable)]
        cls = trace.class_of(variable)
        built = self._container(variable, cls, result)
        if built is not None and (result or issubclass(built.cls, tuple)):
            return built
        if result:
            raise CannotShare(f"it returns or stores a {getattr(cls, '__name__', 'value')}")
        if self.slot is not None and kv_cache.is_cache(cls):
            first = len(self.refs)
            built = self._cache(variable)
            self._in_cache.update(range(first, len(self.refs) + 1))
        return self._add_ref(variable, built)

    def _container(self, variable: Variable, cls: Any, result: bool) -> Built | None:
        trace = self.trace
        contents: dict[Any, Variable] | None = None
        if cls in (tuple, list) or _is_named_tuple(cls):
            contents = dict(enumerate(trace.elements(variable)))
        elif cls is dict:
            contents = trace.entries(variable)
        if contents is None:
            return None
        return _built(cls, {key: self.take(item, result) for key, item in contents.items()})

    def _add_ref(self, variable: Variable, state: Built | None) -> Identity:
        ref = self._forms[id(variable)] = Identity(len(self.refs))
        self.refs.append(variable)
        self.states.append(id(variable) if state is None else state)
        return ref

    def _cache(self, cache: Variable) -> Built:
        trace = self.trace
        attributes = {name: item.realize() for name, item in trace.attributes(cache).items()}
        maker = attributes.get(kv_cache.SLOT_MAKER)
        contents: dict[str, Form] = {}
        for name, item in attributes.items():
            if name == kv_cache.SLOT_LIST and trace.class_of(item) is list:
                contents[name] = self._slot_list(item, maker)
            elif name == kv_cache.SLOT_FLAGS and trace.class_of(item) is dict:
                present = trace.call(operator.contains, item, self.slot).as_python_constant()
                value = self.take(trace.item(item, self.slot)) if present else _constant(None)
                contents[name] = self._own_slot(item, value, present, None)
            else:
                contents[name] = _constant(None) if item is maker else self.take(item)
        return _built(cache.python_type(), contents)

    def _slot_list(self, slots: Variable, maker: Variable | None) -> Identity:
        trace = self.trace
        assert self.slot is not None
        count = trace.length(slots)
        is_new = count <= self.slot
        if is_new and (maker is None or trace.is_constant(maker)):
            self.slot_counts.append(None)
            return self._own_slot(slots, _constant(None), False, count)
        for _ in range(count, self.slot + 1):
            trace.call_method(slots, "append", trace.call(maker))
        slot = trace.item(slots, self.slot).realize()
        contents = {name: self.take(item) for name, item in trace.attributes(slot).items()}
        ref = self._add_ref(slot, _built(slot.python_type(), contents))
        if is_new:
            self.new_slots.append(ref.position)
        self.slot_counts.append(None if is_new else count)
        return self._own_slot(slots, ref, True, self.slot_counts[-1])

    def _own_slot(
        self, table: Variable, value: Form, present: bool, length: int | None
    ) -> Identity:
        contents = {"length": _constant(length), "present": _constant(present), "value": value}
        return self._add_ref(table, _built(kv_cache.OwnSlot, contents))

    @property
    def opaque(self) -> list[Variable]:
        return [ref for ref, state in zip(self.refs, self.states) if isinstance(state, int)]

    @property
    def cache_parts(self) -> list[Variable]:
        return [self.refs[i] for i in self._in_cache if isinstance(self.states[i], Built)]

    def copy(self, leaves: Sequence[Variable]) -> "Values":
        """The same values around other leaves, in containers and caches of their own."""
        copy = Values(self.trace)
        copy._in_cache = self._in_cache
        for leaf in leaves:
            copy.take(leaf)
        for ref, state in zip(self.refs, self.states):
            if isinstance(state, int):
                copy._add_ref(ref, None)
            else:
                copy._add_ref(copy.make(state), state)
        return copy

    def make(self, form: Form) -> Variable:
        if isinstance(form, Leaf):
            return self.leaves[form.position]
        if isinstance(form, Identity):
            return self.refs[form.position]
        if isinstance(form, Constant):
            return self.trace.wrap(form.value)
        items = [self.make(item) for item in form.items]
        if form.cls in (tuple, list):
            return self.trace.wrap(form.cls(items))
        if _is_named_tuple(form.cls):
            return self.trace.call(form.cls, *items)
        contents = dict(zip(form.keys, items))
        if form.cls is dict:
            return self.trace.wrap(contents)
        return self.trace.call(kv_cache.make_object, form.cls, contents)

    def find_writes(self) -> list["Write"]:
        """What has been stored in the caches since this copy was made."""
        writes = []
        for position, (ref, state) in enumerate(zip(self.refs, self.states)):
            if isinstance(state, int):
                continue
            before = dict(zip(state.keys, state.items))
            after = self._contents_now(ref, state.cls)
            changed = {key: form for key, form in after.items() if before.get(key) != form}
            is_resized = len(after) != len(before) and state.cls is list
            is_reordered = state.cls is dict and tuple(after)[: len(before)] != state.keys
            if (
                (changed and position not in self._in_cache)
                or before.keys() - after.keys()
                or is_resized
                or is_reordered
            ):
                raise CannotShare(f"it changes a {state.cls.__name__} that it is given")
            if changed and state.cls is kv_cache.OwnSlot:
                changed = {"value": after["value"]}
            writes += [Write(position, key, form) for key, form in changed.items()]
        return writes

    def _contents_now(self, ref: Variable, cls: type) -> dict[Hashable, Form]:
        if cls not in (list, dict):
            return {key: self.take(item, True) for key, item in self.trace.attributes(ref).items()}
        built = self._container(ref, cls, True)
        if built is None:
            raise CannotShare("it changes a dict that it is given")
        return dict(zip(built.keys, built.items))

    def apply(self, write: "Write") -> None:
        state, ref = self.states[write.ref], self.refs[write.ref]
        assert isinstance(state, Built)
        value = self.make(write.value)
        if state.cls is kv_cache.OwnSlot:
            self.trace.call_method(ref, "__setitem__", self.slot, value)
        elif state.cls in (list, dict):
            self.trace.call_method(ref, "__setitem__", write.key, value)
        else:
            self.trace.call(setattr, ref, write.key, value)

    def examples(self) -> list[torch.Tensor | torch.SymInt]:
        return [example_of(self.trace.node(leaf)) for leaf in self.leaves]


@dataclass(frozen=True, slots=True)
class Write:
    ref: int
    key: Hashable
    value: Form
