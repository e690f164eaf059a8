"""The module that `firesteel.compile` returns."""

import copy
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._compat.dynamo.frames import lookup_backend
from .._compat.modules.calls import REPLICATE
from .groups import layer_ids
from .sharing import ModelBackend

# Generation alone takes up to a dozen traces: prompt and decoding, fixed and dynamic sizes.
_RECOMPILES = 64
# After a graph break in the loop, Dynamo may compile a layer's code once for each layer.
_RECOMPILES_PER_LAYER = 8

_serial_numbers = itertools.count()


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model.forward(*args, **kwargs)


class _Compiled:
    """A model's compiled `forward`, and what it takes to make that again."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self.model = model
        self.options = options
        self.encoder: nn.Module | None = None
        layers = frozenset(layer_ids(model))
        recompiles = None
        if options.get("recompile_limit") is None:
            recompiles = _RECOMPILES + _RECOMPILES_PER_LAYER * len(layers)
        # Dynamo keeps compiled code, and the sizes it has seen, by code object and by name.
        name = f"forward_{next(_serial_numbers)}"
        code = _forward.__code__.replace(co_name=name, co_qualname=name)
        entry = types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        backend = ModelBackend(lookup_backend(options["backend"]), layers, recompiles)
        call = torch.compile(entry, **{**options, "backend": backend})

        @functools.wraps(model.forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return model.forward(*args, **kwargs)
            try:
                return call(model, *args, **kwargs)
            finally:
                backend.interrupts.raise_pending()

        self.forward: Callable[..., Any] = forward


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
    object.__setattr__(compiled, "_compiled", _Compiled(model, options))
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

    # It also runs the encoder apart from the model's `forward`.
    def get_encoder(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._compiled
        encoder = state.model.get_encoder(*args, **kwargs)
        if encoder is state.model or not isinstance(encoder, nn.Module):
            return self if encoder is state.model else encoder
        if state.encoder is None or vars(state.encoder) is not vars(encoder):
            state.encoder = compile_model(encoder, state.options)
        return state.encoder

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
    for method in (get_compiled_call, get_encoder):
        if hasattr(original, "generate") and hasattr(original, method.__name__):
            namespace[method.__name__] = method
    subclass: Any = types.new_class(
        original.__name__, (original,), {}, lambda n: n.update(namespace)
    )
    subclass.forward = _Forward(original)  # Set last, as `__init_subclass__` may wrap it.
    return subclass
