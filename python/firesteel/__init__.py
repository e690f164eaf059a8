"""A torch.compile backend that compiles in seconds, however deep the model."""

import importlib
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
