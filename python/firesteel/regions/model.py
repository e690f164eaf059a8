"""The module that `firesteel.compile` returns."""

import copy
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat.modules.calls import REPLICATE
from .._compat.modules.diversion import allow_diversions
from .entries import Entries
from .methods import diverting_methods


class _Forward:
    """Keeps `forward` out of the attributes, which the original model shares."""

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = original

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._original.forward if instance is None else instance._compiled.forward

    def __set__(self, instance: Any, forward: Callable[..., Any]) -> None:
        instance._compiled.forward = forward


def original_of(model: Any) -> Any:
    """What was given to `compile_model`, if this is its result."""
    is_compiled = isinstance(vars(type(model)).get("forward"), _Forward)
    return model._compiled.model if is_compiled else model


def compile_model(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Make an instance of a subclass that has the very same `__dict__` as the model."""
    model = original_of(model)
    compiled: nn.Module = object.__new__(_subclass_of(type(model)))
    object.__setattr__(compiled, "__dict__", vars(model))
    object.__setattr__(compiled, "_compiled", Entries(model, options))
    return compiled


def _subclass_of(original: type[nn.Module]) -> Any:
    def new(cls: type, *args: Any, **kwargs: Any) -> nn.Module:
        return original(*args, **kwargs)  # As in slicing a Sequential.

    def reduce(self: Any, protocol: int) -> Any:
        return compile_model, (self._compiled.model, self._compiled.options)

    def deepcopy(self: Any, memo: dict[int, Any]) -> nn.Module:
        return compile_model(copy.deepcopy(self._compiled.model, memo), self._compiled.options)

    def replicate(self: Any) -> nn.Module:
        return getattr(self._compiled.model, REPLICATE)()

    # Hugging Face's `generate` would compile the model again, with Inductor.
    def get_compiled_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__call__

    namespace = {
        "__slots__": ("_compiled",),
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__new__": new,
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        REPLICATE: replicate,
    }
    if hasattr(original, "generate") and hasattr(original, get_compiled_call.__name__):
        namespace[get_compiled_call.__name__] = get_compiled_call
    subclass: Any = types.new_class(
        original.__name__, (original,), {}, lambda n: n.update(namespace)
    )
    # These are set last, as `__init_subclass__` may wrap them.
    subclass.forward = _Forward(original)
    for name, method in diverting_methods(original).items():
        allow_diversions()
        if name not in namespace:
            setattr(subclass, name, method)
    return subclass
