"""What the program has changed in torch.

A graph names torch's functions, and tracing it calls whatever those call in turn. torch's version
says what that is only while nobody has replaced any of them.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType

import torch

from .._compat.global_state import operator_function_names, operator_namespaces
from .._compat.ops.registrations import is_in_torch, replaced_kernels
from ..user_code.code_hash import code_hash


def patches_digest() -> str | None:
    """Describe the patches alike in every process. None if one cannot be told from others."""
    if replaced_kernels():
        return None
    names = operator_function_names()
    found = [(name, value) for name, value in _unusual(vars(torch)) if name in names]
    for namespace in operator_namespaces():
        found += [(f"{namespace.__name__}.{name}", x) for name, x in _unusual(vars(namespace))]
    described = [(name, _describe(value)) for name, value in found]
    if any(text is None for _, text in described):
        return None
    return repr((sorted(described), _defaults(vars(torch.nn.functional))))


def _unusual(members: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Find the functions that are not torch's own under their own name."""
    for name, value in list(members.items()):
        if type(value) is BuiltinFunctionType:
            if value.__name__ != name:
                yield name, value
        elif type(value) is FunctionType:
            if value.__name__ != name or not _is_pinned(value):
                yield name, value
        elif isinstance(value, property):
            yield name, value.fget
        elif (callable(value) or isinstance(value, functools.partialmethod)) and not (
            isinstance(value, type) or type(value).__module__ in ("typing", "types")
        ):
            yield name, value


def _is_pinned(function: FunctionType) -> bool:
    inner = getattr(function, "__wrapped__", None)
    if type(inner) is FunctionType and not _is_pinned(inner):
        return False
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return is_in_torch(function.__code__.co_filename) or package in sys.stdlib_module_names


def _describe(value: object) -> str | None:
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    if isinstance(value, FunctionType) and _is_pinned(value):
        return f"{value.__module__}.{value.__qualname__}"
    if type(value).__module__ == "builtins" and not hasattr(value, "__code__"):
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    return code_hash(value)


def _defaults(members: Mapping[str, object]) -> list[object]:
    """List the functions' defaults, since a graph leaves out what its calls left out."""
    functions = [x for x in list(members.values()) if type(x) is FunctionType and _is_pinned(x)]
    return [x for f in functions for x in f.__defaults__ or () if isinstance(x, int | float | str)]
