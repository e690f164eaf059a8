"""Whether a layer would trace as a stand-in did."""

import functools
import struct
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compat.distributed.sharded import placement_types
from .._compat.modules.tables import HOOK_STATE, TABLES, hook_roles, hooks_of
from .._compat.tensors.examples import inner_names, plain_storage
from ..runtime.linked import Hop
from .anatomy import CONTAINERS, attributes_of, contents, dict_field, fields_of, read
from .footprint import Footprint
from .kv_cache import OwnIndex
from .remembering import Remembering
from .stand_in import LEFT_OUT, StandIn

Path = tuple[Hop, ...]

_ATOMS = (bool, int, str, bytes, torch.Size, torch.device)


@dataclass(frozen=True, slots=True)
class Likeness:
    # Takes the cache slot that the call was traced for, if any, a layer, and any number of sets
    # with the `id` of objects that may not be a part of it that the trace handled.
    holds_for: Callable[..., bool]
    # The same, for layers that are checked again and again.
    guard: Callable[..., bool]
    # These lead from a layer for which that holds to its counterparts of the stand-in's tensors,
    tensor_paths: tuple[Path, ...]
    # and of all that is compared.
    part_paths: tuple[Path, ...]
    # The types of the parts that the trace handled, and so may have compared with other objects.
    handled_types: frozenset[type]
    # The source of the check, and the values that it compares with.
    text: tuple[str, list[object]]


def likeness_to(
    stand_in: StandIn, footprint: Footprint, tensors: list[torch.Tensor], mutates: bool
) -> Likeness:
    """Compare all of a layer, but for attributes of its modules that the trace never asked for."""
    writer = _Writer(stand_in, footprint)
    writer.keep_apart(id, writer.distinct)
    if mutates:
        writer.keep_apart(plain_storage, tensors)
    handled = [part for part in writer.distinct if id(part) in footprint.handled]
    writer.keep_from_others(handled)
    source = "\n    ".join(["def holds_for(index, layer, *others):", *writer.lines, "return True"])
    constants = [*writer.scope.values()]
    exec(compile(source, "<firesteel layer check>", "exec"), writer.scope)
    holds_for, paths = writer.scope["holds_for"], (*writer.paths.values(), *writer.tables)
    # A snapshot shows neither of these.
    is_hidden = footprint.asks_for_leaves or writer.follows_references
    handled_paths = [writer.paths[id(part)] for part in handled]
    return Likeness(
        holds_for,
        holds_for if is_hidden else Remembering(holds_for, paths, handled_paths).holds_for,
        tuple(writer.paths[id(tensor)] for tensor in tensors),
        paths,
        frozenset(map(type, handled)),
        (source, constants),
    )


class _Writer:
    """Writes the comparison as straight-line code. Names and keys go in as values, not text."""

    def __init__(self, stand_in: StandIn, footprint: Footprint) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"__name__": __name__, "equivalent": equivalent}
        # The way from a layer to each part, and to each `__dict__` and empty container.
        self.paths: dict[int, Path] = {}
        self.tables: list[Path] = []
        # The parts that code can tell from their equals, each once.
        self.distinct: list[object] = []
        self.follows_references = False
        self._locals: dict[int, str] = {}
        self._own = stand_in.own
        self._footprint = footprint
        self._words = self._constant(footprint.words)
        self._module_tables = {id(vars(x).get(key)) for x in stand_in.modules for key in TABLES}
        self._part(stand_in.module, "layer", ())

    def keep_apart(self, identity: Callable[[Any], int], parts: Collection[object]) -> None:
        """Refuse a layer in which two of these parts are tied."""
        identities = f"map({self._constant(identity)}, {self._listed(parts)})"
        self._refuse_if(f"len(set({identities})) != {len(parts)}")

    def keep_from_others(self, parts: Collection[object]) -> None:
        self.lines.append("for ids in others:")
        self.lines.append(
            f"    if not ids.isdisjoint(map(id, {self._listed(parts)})): return False"
        )

    def _listed(self, parts: Collection[object]) -> str:
        return f"({''.join(self._locals[id(part)] + ', ' for part in parts)})"

    def _constant(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _refuse_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return False")

    def _part(self, part: Any, expression: str, path: Path) -> None:
        if type(part) is OwnIndex:
            self._refuse_if(f"{expression} != index")
        elif id(part) not in self._own:
            self._value(part, expression)
        elif type(part) is weakref.ref:
            self._refuse_if(f"type(v := {expression}) is not {self._constant(weakref.ref)}")
            name, self.follows_references = f"r{len(self.lines)}", True
            self.lines.append(f"{name} = v()")
            self._part(part(), name, (*path, Hop("field", _Target())))
        elif type(part) in CONTAINERS and not part and id(part) not in self._footprint.handled:
            self._refuse_if(f"type(v := {expression}) is not {self._constant(type(part))}", "v")
            self.tables.append(path)
        elif id(part) in self._locals:
            self._refuse_if(f"{expression} is not {self._locals[id(part)]}")
        else:
            name = self._locals[id(part)] = f"p{len(self._locals)}"
            self.paths[id(part)] = path
            self.lines.append(f"{name} = {expression}")
            self._refuse_if(f"type({name}) is not {self._constant(type(part))}")
            if id(part) not in self._module_tables:
                self.distinct.append(part)
            if type(part) in CONTAINERS:
                self._container(part, name, path)
            elif issubclass(type(part), torch.Tensor):
                self._tensor(part, name, path)
            else:
                self._object(part, name, path)

    def _value(self, value: Any, expression: str) -> None:
        """The common cases of `equivalent` are spelled out, to save the call."""
        expected, kind = self._constant(value), self._constant(type(value))
        if _is_told_by_equality(value):
            differs = f"(type(v) is not {kind} or v != {expected})"
        elif type(value) is tuple and all(map(_is_told_by_equality, value)):
            kinds = f"[*map(type, v)] != {self._constant([*map(type, value)])}"
            differs = f"(type(v) is not {kind} or {kinds} or v != {expected})"
        else:
            differs = f"not equivalent(v, {expected})"
        self._refuse_if(f"(v := {expression}) is not {expected} and {differs}")

    def _tensor(self, tensor: torch.Tensor, name: str, path: Path) -> None:
        self._refuse_if(
            f"{name}.dtype is not {self._constant(tensor.dtype)}",
            f"{name}.requires_grad is not {tensor.requires_grad}",
            f"{name}.shape != {tuple(tensor.shape)}",
            f"{name}.layout is not {self._constant(tensor.layout)}",
            f"{name}.stride() != {tensor.stride()}",
            f"{name}.is_neg() is not {tensor.is_neg()}",
            *[f"{name}.is_conj() is not {tensor.is_conj()}"] * tensor.is_complex(),
            f"not {name}.is_cpu"
            if tensor.is_cpu
            else f"{name}.device != {self._constant(tensor.device)}",
        )
        if not (inner := inner_names(tensor)):
            if self._footprint.asks_for_leaves:
                self._refuse_if(f"not {name}.is_leaf")
            self._refuse_if(f"not {self._words}.isdisjoint({name}.__dict__)")
            return
        # Dynamo itself tells subclasses apart by `==` of what they are made from.
        expected = self._constant(_settings_of(self._footprint.words, tensor))
        differs = f"{self._constant(_differs)}({self._words}, {name}, {expected})"
        if attributes := _plain_attributes(tensor):
            # Equal attributes flatten alike, and are much quicker to compare.
            known = ", ".join(map(self._constant, attributes))
            differs = f"not {self._constant(_has_attributes)}({name}, {known}) and {differs}"
        self._refuse_if(differs)
        for key in inner:
            self._part(getattr(tensor, key), f"{name}.{key}", (*path, Hop("attribute", key)))

    def _object(self, part: object, name: str, path: Path) -> None:
        for field in fields_of(type(part)):
            getter = self._constant(functools.partial(read, field))
            self._part(read(field, part), f"{getter}({name})", (*path, Hop("field", field)))
        if (attributes := attributes_of(part)) is None:
            return
        is_module = issubclass(type(part), nn.Module)
        is_all_read = not is_module or id(part) in self._footprint.listed
        get = "{}.__dict__" if is_module else self._constant(attributes_of) + "({})"
        self.lines.append(f"{name}d = {get.format(name)}")
        hop = Hop("attribute", "__dict__") if is_module else Hop("field", dict_field(type(part)))
        self.tables.append(path := (*path, hop))
        self._refuse_if(f"tuple({name}d) != {self._constant(tuple(attributes))}")
        is_hooked = False
        if isinstance(part, nn.Module) and attributes[HOOK_STATE[0]] is not LEFT_OUT:
            is_hooked = bool(hooks_of(part))
            if is_hooked:
                self._hooks(part, name, path[:-1])
        for key, value in attributes.items():
            if value is LEFT_OUT or (is_hooked and key in HOOK_STATE):
                continue
            is_table = is_module and key in TABLES
            is_read = is_all_read or key in self._footprint.names
            if not (is_table or is_read or type(value) is OwnIndex):
                continue
            index = f"[{self._constant(key)}]"
            if is_table and not value:
                self._refuse_if(f"{name}d{index}")
                self.tables.append((*path, Hop("item", key)))
            else:
                self._part(value, f"{name}d{index}", (*path, Hop("item", key)))

    def _hooks(self, module: nn.Module, name: str, path: Path) -> None:
        roles = self._constant(hook_roles(module))
        self._refuse_if(f"{self._constant(hook_roles)}({name}) != {roles}")
        self.lines.append(f"{name}h = {self._constant(hooks_of)}({name})")
        for at, hook in enumerate(hooks_of(module)):
            self._part(hook, f"{name}h[{at}]", (*path, Hop("field", _Hooks()), Hop("item", at)))
        steps = (*path, Hop("attribute", "__dict__"))
        self.tables += [(*steps, Hop("item", key)) for key in HOOK_STATE]

    def _container(self, container: Any, name: str, path: Path) -> None:
        items = contents(container)
        if type(container) is OrderedDict:
            self._refuse_if(f"{name}.__dict__")
        if not isinstance(container, dict):
            self._refuse_if(f"len({name}) != {len(container)}")
        elif all(type(key) is str for key in container):
            self._refuse_if(f"tuple({name}) != {self._constant(tuple(container))}")
        else:
            self._value(tuple(container), f"tuple({name})")
        if not isinstance(container, dict) and self._own.isdisjoint(map(id, container)):
            self._value(tuple(container), f"tuple({name})")
            return
        for key, value in items.items():
            index = f"[{self._constant(key)}]"
            self._part(value, name + index, (*path, Hop("item", key)))


class _Hooks:
    """Gives a module's hooks as if they were a field of it."""

    def __get__(self, module: nn.Module) -> list[Callable[..., object]]:
        return hooks_of(module)


class _Target:
    """Gives what a weak reference refers to as if it were a field of it."""

    def __get__(self, reference: weakref.ref[object]) -> object:
        return reference()


def _settings_of(words: frozenset[str], tensor: Any) -> tuple[object, ...]:
    """Give all of a tensor subclass that a trace may have read, but for its inner tensors."""
    inner, context = tensor.__tensor_flatten__()
    read = [(key, x) for key, x in vars(tensor).items() if key in words and key not in inner]
    return inner, context, [(key, id(x) if torch.is_tensor(x) else x) for key, x in read]


def _plain_attributes(tensor: Any) -> tuple[object, ...] | None:
    """Give what `_has_attributes` takes, if a subclass is only its tensors and its settings."""
    (inner, context), attributes = tensor.__tensor_flatten__(), vars(tensor)
    settings = {*map(id, context.values())} if type(context) is dict else set()
    names = [key for key in attributes if key not in inner]
    values = [attributes[key] for key in names]
    is_plain = all(x is None or type(x) in _ATOMS or id(x) in settings for x in values)
    if not is_plain or fields_of(type(tensor)) or any(map(torch.is_tensor, values)):
        return None
    return tuple(attributes), names, values


def _has_attributes(tensor: Any, keys: tuple[str, ...], names: list[str], values: object) -> bool:
    attributes = tensor.__dict__
    try:
        return tuple(attributes) == keys and [*map(attributes.get, names)] == values
    except (RuntimeError, ValueError):
        return False


def _differs(words: frozenset[str], tensor: torch.Tensor, expected: tuple[object, ...]) -> bool:
    try:
        return _settings_of(words, tensor) != expected
    except (RuntimeError, ValueError):  # Arrays have no truth value.
        return True


def _is_told_by_equality(value: object) -> bool:
    """Whether all that has its type and equals it is `equivalent` to it."""
    return type(value) in _ATOMS or (type(value) is float and 0 != value == value)


def equivalent(one: Any, other: Any) -> bool:
    """Whether two values are one object, or constants that no trace can tell apart."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):
        return False
    if kind in _ATOMS or kind is types.BuiltinMethodType:  # Each lookup makes such a method anew.
        return bool(one == other)
    if kind in (float, complex):  # 0.0 is not -0.0, and NaN is NaN.
        return struct.pack("dd", one.real, one.imag) == struct.pack("dd", other.real, other.imag)
    if kind in (range, slice):
        return equivalent((one.start, one.stop, one.step), (other.start, other.stop, other.step))
    if kind is tuple:
        return len(one) == len(other) and all(map(equivalent, one, other))
    return kind in placement_types() and bool(one == other)
