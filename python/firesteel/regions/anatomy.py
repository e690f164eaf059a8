"""The kinds of Python object whose whole state can be listed, and so copied and compared."""

import functools
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, KeysView, Mapping
from typing import Any

CONTAINERS = (list, tuple, dict, OrderedDict, set)
# The value of a slot or a cell that is not set.
UNSET = object()

Field = types.MemberDescriptorType | types.GetSetDescriptorType

_NAMED_FIELDS: dict[type, str] = {
    types.FunctionType: "__code__ __globals__ __closure__ __defaults__ __kwdefaults__ __name__ "
    "__qualname__ __module__ __doc__ __annotations__",
    types.MethodType: "__func__ __self__",
    types.CellType: "cell_contents",
    functools.partial: "func args keywords",
}
_PLAIN_NEW: object = object.__new__
# A built-in type that Python code cannot make has this flag, and the `__new__` of `object`.
_DISALLOW_INSTANTIATION = 1 << 7
_SIMPLE = frozenset({bool, float, int, str, types.NoneType})
_COLLECTIONS: tuple[type, ...] = (
    list,
    tuple,
    set,
    frozenset,
    deque,
    type({}.keys()),
    type({}.values()),
)


def contents(container: Any) -> dict[Any, Any]:
    """A container's items, by key or by position."""
    return container if isinstance(container, dict) else dict(enumerate(container))


def is_plain(cls: type) -> bool:
    """Whether an instance is no more than its attributes."""
    return cls is types.SimpleNamespace or (
        cls.__new__ is _PLAIN_NEW
        and not (hasattr(cls, "__del__") or cls.__flags__ & _DISALLOW_INSTANTIATION)
    )


def fields_of(cls: type) -> list[Field]:
    """Where an instance keeps state beside its `__dict__`."""
    if cls in _NAMED_FIELDS:
        return [vars(cls)[name] for name in _NAMED_FIELDS[cls].split()]
    slotted = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (member for base in slotted for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def read(field: Field, owner: object) -> object:
    try:
        return field.__get__(owner)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return UNSET


def attributes_of(owner: object) -> dict[str, Any] | None:
    """Its `__dict__`, without running any code of its class."""
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None


def dict_field(cls: type) -> Field:
    """Find the descriptor that gives an instance's `__dict__`."""
    return next(vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base))


def within(values: Iterable[object]) -> dict[int, object]:
    """These values, and all that comparing, hashing or searching them looks at, by `id`."""
    found: dict[int, object] = {}
    todo: list[Any] = list(values)
    while todo:
        value = todo.pop()
        if id(value) in found:
            continue
        found[id(value)], kind = value, type(value)
        if kind in _SIMPLE:
            continue
        if issubclass(kind, dict):
            todo += [*dict.keys(value), *dict.values(value)]
        elif issubclass(kind, _COLLECTIONS):
            todo += value
        elif issubclass(kind, weakref.ref):
            todo.append(weakref.ref.__call__(value))
        elif kind in (types.MethodType, types.BuiltinMethodType):
            todo.append(value.__self__)
        elif kind in (types.SimpleNamespace, types.MappingProxyType):
            mapping: Mapping[object, object] = getattr(value, "__dict__", value)
            todo += [*mapping, *mapping.values()]
    return found


def addresses_within(*values: object) -> KeysView[int]:
    return within(values).keys()
