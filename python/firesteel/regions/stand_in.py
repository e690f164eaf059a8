"""The copy of a layer that Dynamo traces in place of the real one.

Tracing a copy leaves no doubt about what belongs to the layer: whatever the trace reaches by
another way is the same for every layer.
"""

import functools
import operator
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from .._compat.modules.tables import HOOK_STATE, hooks_of
from .._compat.tensors.attributes import without_dynamos_marks
from .._compat.tensors.examples import inner_names
from .anatomy import CONTAINERS, UNSET, attributes_of, contents, fields_of, is_plain, read
from .values import CannotShare

# The steps from a layer to one of its parts.
_Steps = tuple[Callable[[Any], Any], ...]

# What lies deeper is not copied. A layer's modules and tensors lie within a few steps each.
_MAX_STEPS = 64
# Stands for what is not compared, so that a trace which reads it fails.
LEFT_OUT = object()
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


class Peers:
    """Tells what belongs to a layer by looking at the others of its group."""

    def __init__(
        self, layer: nn.Module, peers: Sequence[nn.Module], foreign: Collection[int]
    ) -> None:
        """`foreign` has the `id` of modules that are no part of the layer, if it holds them."""
        self._peers = [peer for peer in peers if peer is not layer]
        self._foreign = {*foreign} - {id(module) for module in layer.modules()}

    def owns(self, value: object, path: _Steps) -> bool:
        """Whether it is no foreign module, or other layers have another in its place."""
        if isinstance(value, nn.Module):
            return id(value) not in self._foreign
        has_twin = False
        for peer in self._peers:
            with suppress(LookupError, TypeError, AttributeError):
                other = functools.reduce(lambda part, step: step(part), path, peer)
                if other is value:
                    return False
                has_twin |= _make_of(other) is _make_of(value)
        return has_twin or type(value) is types.MethodType


class StandIn:
    """Copies a layer's modules, tensors and containers, and the other objects that it `owns`.

    What is not copied must be the very same object in every layer that shares the trace.
    """

    def __init__(
        self, layer: nn.Module, owns: Callable[[object, _Steps], bool], with_hooks: bool
    ) -> None:
        """Without hooks, the layer's own are `LEFT_OUT`. Those of its parts always count."""
        self._owns = owns
        self.with_hooks = with_hooks
        self._unhooked = None if with_hooks else layer
        self._copies: dict[int, Any] = {}
        # What `owns` answered, in order.
        self.answers: list[bool] = []
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        self.module: nn.Module = self._copy(layer, ())
        if self.module is layer:
            raise CannotShare("it keeps state outside its attributes")
        # Every part that is a copy, in an order that equal layers have in common.
        self.parts = [copy for address, copy in self._copies.items() if id(copy) != address]
        self.own = set(map(id, self.parts))

    def _copy(self, value: Any, path: _Steps) -> Any:
        kind = type(value)
        if kind in (bool, int, float, str) or value is None:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # This stays, unless a copy is made.
            if issubclass(kind, torch.Tensor):
                self._copy_tensor(value, path)
            elif len(path) > _MAX_STEPS:
                pass
            elif kind in CONTAINERS:
                self._copy_container(value, path)
            elif kind is weakref.ref:
                self._copy_reference(value)
            elif issubclass(kind, nn.Module):
                if self._is_own(value, path):
                    self._copy_module(value, path)
            elif (kind in _CALLABLES or kind is types.CellType or is_plain(kind)) and (
                self._is_own(value, path)
            ):
                self._copy_object(value, path)
        return self._copies[id(value)]

    def _is_own(self, value: object, path: _Steps) -> bool:
        self.answers.append(self._owns(value, path))
        return self.answers[-1]

    def _copy_tensor(self, tensor: torch.Tensor, path: _Steps) -> None:
        if tensor.layout != torch.strided or tensor.is_nested:
            return
        if type(tensor) in (torch.Tensor, nn.Parameter):
            self._copies[id(tensor)] = alias = _alias(tensor)
            self.tensors.append(alias)
        elif (names := inner_names(tensor)) and all(name.isidentifier() for name in names):
            self._copies[id(tensor)] = alias = _alias(tensor)
            for name in names:
                inner = self._copy(getattr(tensor, name), (*path, operator.attrgetter(name)))
                if inner is not getattr(alias, name):
                    setattr(alias, name, inner)

    def _copy_reference(self, reference: weakref.ref[Any]) -> None:
        """A recurrent module keeps these, to see whether its weights have been replaced."""
        target = reference()
        if isinstance(target, torch.Tensor) and self._copies.get(id(target), target) is not target:
            self._copies[id(reference)] = weakref.ref(self._copies[id(target)])

    def _copy_container(self, container: Any, path: _Steps) -> None:
        kind = type(container)
        if kind is not tuple:
            self._copies[id(container)] = copy = kind()
        if kind is set:  # Its members are not copied, since their order may follow their address.
            copy.update(container)
            return
        items = {
            key: self._copy(item, (*path, operator.itemgetter(key)))
            for key, item in contents(container).items()
        }
        if kind is list:
            copy.extend(items.values())
        elif kind is not tuple:
            copy.update(items)
        elif not all(map(operator.is_, items.values(), container)):
            self._copies[id(container)] = tuple(items.values())

    def _copy_module(self, module: nn.Module, path: _Steps) -> None:
        try:
            copy = object.__new__(type(module))
        except TypeError:  # It is a dict or a list as well.
            return
        self.modules.append(copy)
        self._fill(copy, module, path)

    def _copy_object(self, value: Any, path: _Steps) -> None:
        def part(name: str) -> Any:
            return self._copy(getattr(value, name), (*path, operator.attrgetter(name)))

        kind: Any = type(value)
        if kind is types.MethodType:
            self._copies[id(value)] = kind(part("__func__"), part("__self__"))
        elif kind is functools.partial:
            copy: Any = kind(value.func)
            self._copies[id(value)] = copy
            copy.__setstate__((part("func"), part("args"), part("keywords"), part("__dict__")))
        elif kind is types.FunctionType:
            self._copies[id(value.__globals__)] = value.__globals__
            self._fill(
                kind(value.__code__, value.__globals__, None, None, part("__closure__")),
                value,
                path,
            )
        else:
            self._fill(kind.__new__(kind), value, path)

    def _fill(self, copy: object, value: object, path: _Steps) -> None:
        self._copies[id(value)] = copy
        for field in fields_of(type(value)):
            item = self._copy(read(field, value), (*path, functools.partial(read, field)))
            if item is not UNSET and item is not read(field, copy):
                field.__set__(copy, item)
        if (theirs := attributes_of(value)) and (ours := attributes_of(copy)) is not None:
            if isinstance(value, nn.Module) and value is not self._unhooked:
                for at, hook in enumerate(hooks_of(value)):  # Peers have them under other keys.
                    self._copy(hook, (*path, hooks_of, operator.itemgetter(at)))
            for name, item in theirs.items():
                steps: _Steps = (*path, attributes_of, operator.itemgetter(name))
                is_left_out = value is self._unhooked and name in HOOK_STATE
                ours[name] = LEFT_OUT if is_left_out else self._copy(item, steps)

    def release(self) -> None:
        """Let go of the real layer's memory. The guards keep the stand-in itself alive."""
        for tensor in self.tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _make_of(value: object) -> object:
    return value.__code__ if type(value) is types.FunctionType else type(value)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()):
        alias = tensor.detach()
        if isinstance(tensor, nn.Parameter):
            alias = nn.Parameter(alias, tensor.requires_grad)
        else:
            alias.requires_grad_(tensor.requires_grad)
    vars(alias).update(without_dynamos_marks(tensor))
    return alias
