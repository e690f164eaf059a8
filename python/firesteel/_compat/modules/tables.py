"""The dicts in which a module keeps its parts and its hooks."""

from collections.abc import Callable

import torch
from torch import nn

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# These say, by the same keys, how some of the hooks are called.
_HOOK_FLAGS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
)
GLOBAL_HOOK_TABLES = tuple(f"_global{name}" for name in HOOK_TABLES)
HOOK_STATE = (*HOOK_TABLES, *_HOOK_FLAGS)
TABLES = ("_modules", "_parameters", "_buffers", *HOOK_TABLES)


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return vars(module)["_modules"]


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return vars(module)["_parameters"]


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module)["_buffers"]


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    """List a module's own hooks. The keys that torch gives them differ between equal modules."""
    tables = vars(module)
    return [hook for name in HOOK_TABLES for hook in tables[name].values()]


def hook_roles(module: nn.Module) -> list[tuple[object, ...]]:
    """Say for each of `hooks_of` when and how it is called."""
    tables = vars(module)
    keys = [(name, key) for name in HOOK_TABLES for key in tables[name]]
    return [(name, *[key in tables[flag] for flag in _HOOK_FLAGS]) for name, key in keys]


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, name) for name in GLOBAL_HOOK_TABLES)
