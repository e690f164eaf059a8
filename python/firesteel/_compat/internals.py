"""Finding torch's internals by name, with a clear error for one that has moved."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn

import torch


class TorchChanged(RuntimeError):
    """This torch lacks something private that firesteel relies on."""


def missing(what: str) -> NoReturn:
    raise TorchChanged(
        f"firesteel relies on {what}, which torch {torch.__version__} does not have there. "
        "Use a released torch that firesteel supports, and check that nothing has patched it."
    )


def internal(owner: str, *spellings: str) -> Any:
    """Get `module:name`, or the first of these attributes of it. Versions spell some otherwise."""
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        missing(owner)
    for name in spellings:
        if hasattr(found, name):
            return getattr(found, name)
    return missing(f"{owner}.{spellings[0]}") if spellings else found


def name_of(owner: str) -> str:
    """Give the name by which graphs show one of torch's functions, which has to exist."""
    return internal(owner).__name__


def signature_with(function: Callable[..., object], *parameters: str) -> inspect.Signature:
    """Give the signature by which a call's arguments are found, having checked for these."""
    signature = inspect.signature(function)
    for name in parameters:
        if name not in signature.parameters:
            missing(f"the parameter {name!r} of {function.__module__}.{function.__name__}")
    return signature
