"""A torch.compile backend that compiles in seconds, however deep the model."""

import contextlib
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import distributed, lazy, pytree
    from .backend import reset, stats
    from .regions import compile
    from .reporting import explain
    from .saving.loader import load
    from .saving.saver import save
    from .user_code.extensions import register_lowering, register_pass

__all__ = [
    "compile",
    "distributed",
    "explain",
    "lazy",
    "load",
    "pytree",
    "register_lowering",
    "register_pass",
    "reset",
    "save",
    "stats",
]

# Where each name lives. Importing on first use keeps `import firesteel` free.
_SUBMODULES = {"distributed", "lazy", "pytree"}
_HOMES = {
    "compile": "regions",
    "explain": "reporting",
    "load": "saving.loader",
    "register_lowering": "user_code.extensions",
    "register_pass": "user_code.extensions",
    "reset": "backend",
    "save": "saving.saver",
    "stats": "backend",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


class _Introductions:
    """Tells other libraries of firesteel as soon as they are imported, which is before they ask."""

    # A module of theirs, and the one of ours whose import does the telling.
    MODULES = MappingProxyType(
        {
            # `load_cache_artifacts` drops what it has not been told of.
            "torch.fx.experimental.symbolic_shapes": ".cache.artifacts",
            "accelerate.utils.dataclasses": "._compat.accelerate",
        }
    )

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.MODULES else None
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                self.tell(name)

            spec.loader.exec_module = run_and_tell  # type: ignore[method-assign]
        return spec

    def tell(self, name: str) -> None:
        with contextlib.suppress(RuntimeError):  # An unsupported torch, which any use reports.
            importlib.import_module(self.MODULES[name], __name__)

    def start(self) -> None:
        for name in self.MODULES.keys() & sys.modules.keys():
            self.tell(name)
        if not self.MODULES.keys() <= sys.modules.keys():
            sys.meta_path.insert(0, self)


_Introductions().start()
