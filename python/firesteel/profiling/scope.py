"""Which of the model's modules is being called, read from the stack while a block is watched.

A graph's module paths start at the frame that Dynamo traced. After a graph break in a layer,
that frame is the layer's, and the graph serves every layer like it.
"""

import functools
import inspect
import re
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from .._compat.modules.calls import MODULE_CALL, uncompiled

# The global under which one layer is traced for all like it.
TRACED_LAYER = "__firesteel_layer"
_TRACED_LAYER = re.compile(rf"G\['{TRACED_LAYER}\w*'\]")

# A node's `nn_module_stack`: the path and the class of each module that it is in.
ModuleStack = Mapping[str, tuple[str, object]]


class Scope(NamedTuple):
    path: str = ""  # From the outermost module that is being called.
    module: "weakref.ref[nn.Module] | None" = None

    def resolve(self, traced: str) -> str:
        """The model's name for a module of the graph, whose path may start with a variable."""
        rest = traced.partition(".")[2]
        module = None if self.module is None else self.module()
        for path in (traced, rest):
            if module is not None and _holds(module, path):
                return ".".join(filter(None, (self.path, path)))
        return traced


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


def within_layer(stack: ModuleStack | None, layer: str | None) -> ModuleStack | None:
    """Give the modules of a template's node as they are in the call of one layer."""
    if not stack or layer is None:
        return stack
    named = functools.partial(_TRACED_LAYER.sub, lambda _: layer)
    return {key: (named(path), kind) for key, (path, kind) in stack.items()}


def _modules_being_called() -> list[nn.Module]:
    """Reading a frame's locals keeps them alive, so only frames that hold no temporary are read."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            modules.append(uncompiled(frame.f_locals[code.co_varnames[0]]))
        frame = frame.f_back
    return modules


def _holds(module: nn.Module, path: str) -> bool:
    try:
        module.get_submodule(path)
    except AttributeError:
        return False
    return True
