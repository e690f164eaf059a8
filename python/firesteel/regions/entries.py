"""The functions that Dynamo compiles for a model: its `forward`, and the calls of its parts."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.dynamo.frames import lookup_backend
from .._compat.modules.diversion import call_with_hooks, current_diversion
from .._compat.modules.tables import child_table, parameter_table
from .groups import layer_ids
from .sharing import ModelBackend

# Generation alone takes up to a dozen traces: prompt and decoding, fixed and dynamic sizes.
_RECOMPILES = 64
# After a graph break in the loop, Dynamo may compile a layer's code once for each layer.
_RECOMPILES_PER_LAYER = 8

_serial_numbers = itertools.count()

# Takes a module, and then the arguments for it.
Entry = Callable[..., Any]


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model.forward(*args, **kwargs)


class Entries:
    """A model's compiled code, and what it takes to make that again."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self.model = model
        self.options = options
        layers = frozenset(layer_ids(model))
        recompiles = None
        if options.get("recompile_limit") is None:
            recompiles = _RECOMPILES + _RECOMPILES_PER_LAYER * len(layers)
        self._backend = ModelBackend(lookup_backend(options["backend"]), layers, recompiles)
        self._by_build: dict[object, Entry] = {}
        self._by_module = WeakIdKeyDictionary()
        call = self._entry(_forward)

        @functools.wraps(model.forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return model.forward(*args, **kwargs)
            return call(model, *args, **kwargs)

        self.forward: Callable[..., Any] = forward

    def call_of(self, module: nn.Module) -> Callable[..., Any] | None:
        """Give the compiled call of a module that one of the model's other methods calls."""
        is_trivial = not (child_table(module) or parameter_table(module))
        if is_trivial or rewrites_itself(module) or vars(module) is vars(self.model):
            return None
        entry = self._by_module.get(module)
        if entry is None:
            # Like layers that a method calls in turn take one trace.
            weights = (x for x in nn.Module.parameters(module) if not nn.parameter.is_lazy(x))
            build = type(module), tuple(weight.shape for weight in weights)
            if build not in self._by_build:
                self._by_build[build] = self._entry(call_with_hooks)
            entry = self._by_module[module] = self._by_build[build]
        return functools.partial(entry, module)

    def _entry(self, function: Entry) -> Entry:
        # Dynamo keeps compiled code, and the sizes it has seen, by code object and by name.
        name = f"forward_{next(_serial_numbers)}"
        code = function.__code__.replace(co_name=name, co_qualname=name)
        copy = types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        backend = self._backend
        compiled = torch.compile(copy, **{**self.options, "backend": backend})

        def entry(*args: Any, **kwargs: Any) -> Any:
            outer = current_diversion.set(None)
            try:
                return compiled(*args, **kwargs)
            finally:
                current_diversion.reset(outer)
                backend.interrupts.raise_pending()

        return entry


def rewrites_itself(model: nn.Module) -> bool:
    """Whether it changes its class or its `forward` as it goes."""
    kinds = (torch.fx.GraphModule, nn.modules.lazy.LazyModuleMixin, torch.jit.ScriptModule)
    return isinstance(model, kinds)
