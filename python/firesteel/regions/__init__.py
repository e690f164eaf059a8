"""`firesteel.compile`: `torch.compile`, with each repeated layer traced once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import nn

from ..context.collector import collection_postponed

__all__ = ["compile"]

Model = TypeVar("Model", bound=Callable[..., Any])


@overload
def compile(model: Model, **options: Any) -> Model: ...
@overload
def compile(model: None = None, **options: Any) -> Callable[[Model], Model]: ...
def compile(model: Any = None, **options: Any) -> Any:
    """Compile a model or a function. The keywords are those of `torch.compile`.

    For a module, the result is an instance of the module's class that shares its parameters,
    buffers, hooks and attributes. The module itself still runs eagerly.
    """
    if model is None:
        return functools.partial(compile, **options)
    if options.get("disable"):
        return model
    options = {"backend": "firesteel", **options}
    if isinstance(model, nn.Module):
        with collection_postponed():
            from .entries import rewrites_itself
            from .model import compile_model

            if not rewrites_itself(model):
                return compile_model(model, options)
    return torch.compile(model, **options)
