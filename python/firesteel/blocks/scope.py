"""Which of the model's modules is being called, read from the stack while a block is watched.

A graph's module paths start at the frame that Dynamo traced. After a graph break in a layer, or
under `firesteel.compile`, that frame is a layer's, and the graph serves every layer like it.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .._compat.modules.calls import MODULE_CALL, uncompiled

# The global under which `firesteel.compile` traces one layer for all like it.
TRACED_LAYER = "__firesteel_layer"


class Scope(NamedTuple):
    path: str = ""  # From the outermost module that is being called.
    module: "weakref.ref[nn.Module] | None" = None

    def resolve(self, traced: str) -> str:
        """The model's name for a module of the graph, whose path may start with a variable."""
        variable, _, rest = traced.partition(".")
        module = None if self.module is None else self.module()
        for path in (traced, rest):
            if module is not None and _holds(module, path):
                return ".".join(filter(None, (self.path, path)))
        return traced.replace(variable, "layer") if variable.startswith(TRACED_LAYER) else traced


class Scopes:
    def __init__(self) -> None:
        self._paths: dict[tuple[int, int], str] = {}

    def current(self) -> Scope:
        if not (modules := _modules_being_called()):
            return Scope()
        innermost, root = modules[0], modules[-1]
        # What `firesteel.compile` returns shares the attributes of the model.
        if vars(root) is vars(innermost):
            return Scope("", weakref.ref(innermost))
        if (key := (id(root), id(innermost))) not in self._paths:
            self._paths[key] = type(innermost).__name__
            for path, module in root.named_modules():
                self._paths[id(root), id(module)] = path.replace("._orig_mod", "")
        return Scope(self._paths[key], weakref.ref(innermost))


def call_for_layer(layer: nn.Module, compiled: Callable[..., Any], *args: Any) -> Any:
    """Run code that stands for a call of `layer`. This frame is what tells a watcher so."""
    return compiled(*args)


def _modules_being_called() -> list[nn.Module]:
    """Reading a frame's locals keeps them alive, so only frames that hold no temporary are read."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL or code is call_for_layer.__code__:
            modules.append(uncompiled(frame.f_locals[code.co_varnames[0]]))
        frame = frame.f_back
    return modules


def _holds(module: nn.Module, path: str) -> bool:
    try:
        module.get_submodule(path)
    except AttributeError:
        return False
    return True
