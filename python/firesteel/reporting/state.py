"""What a call can reach, as it was before the call, and putting that back."""

import functools
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from .._compat.tensors.autograd_nodes import set_version
from .._compat.tensors.examples import inner_values, version_of

_ABSENT = object()
_LIBRARIES = sys.stdlib_module_names | {"firesteel"}


class Snapshot:
    """Follows containers, attributes, closures, the user's classes and the globals that they name.

    It holds a copy of each tensor and array that it finds. Objects of the standard library, such
    as loggers and queues, are left out.
    """

    def __init__(self, *roots: object) -> None:
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate())
        ]
        if (drawn := sys.modules.get("numpy.random")) is not None:
            self._undo.append(functools.partial(drawn.set_state, drawn.get_state()))
        self.add([torch.default_generator, *torch.cuda.default_generators, *roots])

    def add(self, roots: Iterable[object]) -> None:
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen and not isinstance(value, str | int | float | None):
                self._seen[id(value)] = value
                waiting += self._keep(value)

    def restore(self) -> None:
        """Write back what has changed."""
        with torch.no_grad():
            for undo in reversed(self._undo):
                undo()

    def _keep(self, value: Any) -> Iterable[object]:
        """Keep a value's state, and give what it leads to."""
        if isinstance(value, torch.Tensor):
            return self._keep_tensor(value)
        if isinstance(value, torch.UntypedStorage):
            self._undo.append(functools.partial(_restore_storage, value, value.clone()))
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif type(value) is random.Random:
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif str(type(value).__module__).partition(".")[0] == "numpy":
            self._keep_numpy(value)
        elif isinstance(value, FunctionType):
            return self._keep_function(value)
        elif isinstance(value, MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, CellType):
            return self._keep_attributes(value, ["cell_contents"])
        elif isinstance(value, type):
            return self._keep_class(value)
        elif not isinstance(value, ModuleType):
            return [*self._keep_items(value), *self._keep_object(value)]
        return ()

    def _keep_numpy(self, value: Any) -> None:
        numpy = sys.modules["numpy"]
        if type(value) is numpy.ndarray and value.flags.writeable:
            self._undo.append(functools.partial(numpy.copyto, value, value.copy()))
        elif isinstance(value, numpy.random.RandomState):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, numpy.random.Generator):
            bits = value.bit_generator
            self._undo.append(functools.partial(setattr, bits, "state", bits.state))

    def _keep_items(self, value: Any) -> list[object]:
        if isinstance(value, dict):
            self._undo.append(functools.partial(_restore_dict, value, dict(value.items())))
            return [*value, *value.values()]
        if isinstance(value, list | set | deque):
            self._undo.append(functools.partial(_restore_items, value, list(value)))
        return list(value) if isinstance(value, list | set | deque | tuple | frozenset) else []

    def _keep_object(self, value: Any) -> list[object]:
        kind = type(value)
        if _is_library(kind.__module__) and kind is not SimpleNamespace:
            return []
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member).__name__ == "member_descriptor"
        ]
        forward = kind.forward if isinstance(value, torch.nn.Module) else None
        return [
            getattr(value, "__dict__", None),
            kind,
            forward,
            *self._keep_attributes(value, slots),
        ]

    def _keep_class(self, cls: type) -> list[object]:
        if not _is_users(sys.modules.get(cls.__module__)):
            return []
        saved = {name: value for name, value in vars(cls).items() if not name.startswith("__")}

        def undo() -> None:
            for name in {name for name in vars(cls) if not name.startswith("__")} - saved.keys():
                delattr(cls, name)
            for name, old in saved.items():
                if vars(cls).get(name, _ABSENT) is not old:
                    setattr(cls, name, old)

        self._undo.append(undo)
        members = (
            x.__func__ if type(x) in (classmethod, staticmethod) else x for x in vars(cls).values()
        )
        return [*members, *cls.__bases__]

    def _keep_attributes(self, owner: object, names: Iterable[str]) -> list[object]:
        saved = {name: _attribute(owner, name) for name in names}

        def undo() -> None:
            for name, old in saved.items():
                if old is not _ABSENT and _attribute(owner, name) is not old:
                    object.__setattr__(owner, name, old)

        self._undo.append(undo)
        return list(saved.values())

    def _keep_function(self, function: FunctionType) -> list[object]:
        found: list[object] = [function.__closure__, function.__defaults__]
        scope = function.__globals__
        if _is_installed(scope.get("__name__"), function.__code__.co_filename):
            return found
        names = _names_in(function.__code__)
        modules = [vars(scope[name]) for name in names if _is_users(scope.get(name))]
        for namespace in (scope, *modules):
            saved = {name: namespace[name] for name in names if name in namespace}
            self._undo.append(functools.partial(namespace.update, saved))
            found += saved.values()
        return [*found, vars(function)]

    def _keep_tensor(self, tensor: torch.Tensor) -> list[object]:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("firesteel.explain cannot undo the first call of a lazy module.")
        version = version_of(tensor)
        has_grad = tensor.is_leaf or tensor.retains_grad
        grad = tensor.grad if has_grad else None
        parts: list[object] = []
        alias = copy = None
        if (inner := inner_values(tensor)) is not None:
            parts += inner
        elif tensor.layout is not torch.strided or tensor.is_nested:
            copy = tensor.detach().clone()
        elif not tensor.is_meta:
            alias = tensor.detach()
            parts.append(tensor.untyped_storage())

        def undo() -> None:
            if alias is not None and _placement(tensor) != _placement(alias):
                tensor.data = alias
            if version_of(tensor) != version:
                if copy is not None:
                    tensor.copy_(copy)
                # A backward that is still to come checks this number.
                set_version(tensor, version)
            if has_grad and tensor.grad is not grad:
                tensor.grad = grad

        self._undo.append(undo)
        return [*parts, grad]


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_installed(module: object, file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or _is_library(module)


def _is_users(module: object) -> bool:
    """Tell whether it is a module of the user's own."""
    if not isinstance(module, ModuleType):
        return False
    return not _is_installed(module.__name__, vars(module).get("__file__") or "")


def _attribute(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return _ABSENT


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _same(first: Iterable[object], second: Iterable[object]) -> bool:
    return [*map(id, first)] == [*map(id, second)]


def _restore_storage(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    now, then = (
        torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in (storage, saved)
    )
    if not torch.equal(now, then):
        now.copy_(then)


def _restore_dict(items: Any, saved: dict[object, object]) -> None:
    if not (_same(items, saved) and _same(items.values(), saved.values())):
        base: Any = OrderedDict if isinstance(items, OrderedDict) else dict
        base.clear(items)
        for key, value in saved.items():
            base.__setitem__(items, key, value)


def _restore_items(items: Any, saved: list[object]) -> None:
    if not _same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)
