"""Whether a layer would trace as a stand-in did. This runs for every layer on every call."""

import functools
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._compat.examples import plain_storage
from .kv_cache import INDEX_NAME, OwnIndex
from .stand_in import CONTAINERS, TABLES, StandIn, contents

_ATOMS = (bool, int, str, bytes, torch.Size, torch.device, range)
_PLAIN_NEW: object = object.__new__


@dataclass(frozen=True, slots=True)
class Likeness:
    # Takes the cache slot that the call was traced for, if any, and a layer.
    holds_for: Callable[[int | None, nn.Module], bool]
    # The layer's counterparts of the stand-in's tensors.
    tensors_of: Callable[[nn.Module], tuple[torch.Tensor, ...]]


def likeness_to(
    stand_in: StandIn, names_read: Collection[object], tensors: list[torch.Tensor], mutates: bool
) -> Likeness:
    """Compare the build, the tensors' metadata, and the attributes that the trace read."""
    writer = _Writer(stand_in, names_read)
    writer.keep_apart(id, writer.distinct)
    if mutates:
        writer.keep_apart(plain_storage, tensors)
    fetched = "".join(f"{writer.paths[id(tensor)]}, " for tensor in tensors)
    source = "\n    ".join(["def holds_for(index, layer):", *writer.lines, "return True"])
    source += f"\ndef tensors_of(layer):\n    return ({fetched})"
    exec(compile(source, "<firesteel layer check>", "exec"), writer.scope)
    return Likeness(writer.scope["holds_for"], writer.scope["tensors_of"])


class _Writer:
    """Writes the comparison as straight-line code. Names and keys go in as values, not text."""

    def __init__(self, stand_in: StandIn, names_read: Collection[object]) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"__name__": __name__, "equivalent": equivalent}
        self.paths: dict[int, str] = {}
        # Its modules and tensors, each once.
        self.distinct: list[object] = []
        self._locals: dict[int, str] = {}
        self._own = stand_in.own
        self._names_read = names_read
        self._part(stand_in.module, "layer", "layer")

    def keep_apart(self, identity: Callable[[Any], int], parts: Collection[object]) -> None:
        """Refuse a layer in which two of these parts are tied."""
        listed = "".join(f"{self._locals[id(part)]}, " for part in parts)
        self._refuse_if(f"len(set(map({self._constant(identity)}, ({listed})))) != {len(parts)}")

    def _constant(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _refuse_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return False")

    def _part(self, part: Any, expression: str, path: str) -> None:
        if isinstance(part, OwnIndex):
            self._refuse_if(f"{expression} != index")
        elif id(part) not in self._own:
            self._value(part, expression)
        elif id(part) in self._locals:
            self._refuse_if(f"{expression} is not {self._locals[id(part)]}")
        else:
            name = self._locals[id(part)] = f"p{len(self._locals)}"
            self.paths[id(part)] = path
            self.lines.append(f"{name} = {expression}")
            self._refuse_if(f"type({name}) is not {self._constant(type(part))}")
            if isinstance(part, torch.Tensor | nn.Module):
                self.distinct.append(part)
            if isinstance(part, torch.Tensor):
                self._tensor(part, name)
            elif isinstance(part, nn.Module):
                self._module(part, name, path)
            elif isinstance(part, types.MethodType):
                self._refuse_if(f"{name}.__func__ is not {self._constant(part.__func__)}")
                self._part(part.__self__, f"{name}.__self__", f"{path}.__self__")
            else:
                self._container(part, name, path)

    def _value(self, value: Any, expression: str) -> None:
        """The common cases of `equivalent` are spelled out, to save the call."""
        expected, kind = self._constant(value), self._constant(type(value))
        if type(value) in CONTAINERS and not value:
            self._refuse_if(f"type(v := {expression}) is not {kind}", "v")
            return
        if type(value) in _ATOMS or (type(value) is float and 0 != value == value):
            differs = f"(type(v) is not {kind} or v != {expected})"
        else:
            differs = f"not equivalent(v, {expected})"
        self._refuse_if(f"(v := {expression}) is not {expected} and {differs}")

    def _tensor(self, tensor: torch.Tensor, name: str) -> None:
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

    def _module(self, module: nn.Module, name: str, path: str) -> None:
        attributes = vars(module)
        self.lines.append(f"{name}d = {name}.__dict__")
        self._refuse_if(f"tuple({name}d) != {self._constant(tuple(attributes))}")
        for key, value in attributes.items():
            if key in TABLES and not value:
                self._refuse_if(f"{name}d[{self._constant(key)}]")
            elif (
                key in self._names_read
                or id(value) in self._own
                or (key == INDEX_NAME and isinstance(value, OwnIndex))
            ):
                index = f"[{self._constant(key)}]"
                self._part(value, f"{name}d{index}", f"{path}.__dict__{index}")

    def _container(self, container: Any, name: str, path: str) -> None:
        if isinstance(container, dict):
            self._refuse_if(f"tuple({name}) != {self._constant(tuple(container))}")
        else:
            self._refuse_if(f"len({name}) != {len(container)}")
        for key, value in contents(container).items():
            index = f"[{self._constant(key)}]"
            self._part(value, name + index, path + index)


def equivalent(one: Any, other: Any, outermost: bool = True) -> bool:
    """Whether no trace can tell two attribute values apart.

    What can be changed in place is compared by value only at the outermost level, where a change
    made earlier in the same trace is noticed.
    """
    if one is other:
        return True
    kind: Any = type(one)
    if kind is not type(other):
        return False
    if kind in _ATOMS:
        return bool(one == other)
    if kind in (float, complex):
        return repr(one) == repr(other)  # 0.0 is not -0.0
    if kind is tuple or (outermost and kind in CONTAINERS):
        return _same_items(contents(one), contents(other))
    if not outermost:
        return False
    if kind is types.FunctionType:
        return (
            one.__code__ is other.__code__
            and one.__globals__ is other.__globals__
            and _same_items(_captures(one), _captures(other))
        )
    if kind is functools.partial:
        return _same_items(_bound(one), _bound(other))
    is_plain = kind.__new__ is _PLAIN_NEW and not hasattr(kind, "__slots__")
    if is_plain and hasattr(one, "__dict__") and not isinstance(one, nn.Module):
        return _same_items(vars(one), vars(other))
    return False


def _same_items(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return len(one) == len(other) and all(
        equivalent(a, b, False) and equivalent(one[a], other[b], False) for a, b in zip(one, other)
    )


def _bound(partial: "functools.partial[Any]") -> dict[Any, Any]:
    return {0: partial.func, 1: partial.args, **partial.keywords}


def _captures(function: types.FunctionType) -> dict[Any, Any]:
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    keywords = tuple((function.__kwdefaults__ or {}).items())
    return {0: cells, 1: function.__defaults__, 2: keywords, **vars(function)}
