"""A compiled model's other methods, which run as they are and call compiled modules."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import nn

from .._compat.modules.diversion import Diversion, current_diversion


def diverting_methods(original: type[nn.Module]) -> dict[str, object]:
    """Give what a compiled subclass has in place of the methods that `original` adds."""
    members = {name: x for base in reversed(original.__mro__) for name, x in vars(base).items()}
    methods: dict[str, object] = {
        name: _Method(original, name)
        for name, member in members.items()
        if inspect.isfunction(member) and not (name.startswith("__") or name in vars(nn.Module))
    }
    if original.__getattr__ is not nn.Module.__getattr__:
        methods["__getattr__"] = _lending(original)
    return methods


class _Method:
    """On the class it is the original's method, since libraries compare those."""

    def __init__(self, original: type[nn.Module], name: str) -> None:
        self._original = original
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return getattr(self._original, self._name)
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(getattr(self._original, self._name), instance)
        return types.MethodType(self._function, instance)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        original, name = self._original, self._name

        @functools.wraps(getattr(original, name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _run(self._compiled.call_of, getattr(original, name), self, *args, **kwargs)

        method.__name__ = name  # A bound method is pickled by this.
        return method


def _lending(original: type[nn.Module]) -> Callable[[Any, str], Any]:
    """A wrapper may pass on the methods of the model that it holds."""

    def __getattr__(self: Any, name: str) -> Any:
        found: Any = original.__getattr__(self, name)
        if torch.compiler.is_dynamo_compiling() or not inspect.ismethod(found):
            return found
        diverted = functools.partial(_run, self._compiled.call_of, found)
        return functools.update_wrapper(diverted, found)

    return __getattr__


def _run(diversion: Diversion, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return function(*args, **kwargs)
    outer = current_diversion.set(diversion)
    try:
        result = function(*args, **kwargs)
    finally:
        current_diversion.reset(outer)
    if inspect.isgenerator(result) and inspect.getgeneratorstate(result) == inspect.GEN_CREATED:
        return _steps(diversion, result)
    return result


def _steps(diversion: Diversion, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """A generator's code runs later, between pieces of its caller's."""
    resume: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            item = _run(diversion, resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = steps.send, (yield item)
        except BaseException as error:
            resume, value = steps.throw, error
