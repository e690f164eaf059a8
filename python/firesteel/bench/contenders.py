"""The ways to run a model. This file imports no torch, since the parent process reads it too."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module

TITLES = {
    "eager": "eager",
    "aot_eager": "`aot_eager`",
    "inductor": "Inductor",
    "inductor-layers": "Inductor per layer",
    "inductor-nested": "`nested_compile_region`",
    "inductor-precompile": "`precompile`",
    "inductor-frozen": "Inductor, frozen",
    "firesteel": "firesteel",
    "firesteel-frozen": "firesteel, frozen",
    "firesteel-no-reuse": "firesteel, no reuse",
    "firesteel.compile": "`firesteel.compile`",
}


def is_inductor(contender: str) -> bool:
    return contender.startswith("inductor")


def prepare(contender: str, model: Any, **settings: Any) -> Callable[..., object]:
    import torch

    match contender:
        case "eager":
            return model
        case "inductor-layers":
            return _per_layer(model)
        case "inductor-nested":
            return _with_nested_regions(model)
        case "inductor-precompile":
            return _precompiled(model)
        case "inductor-frozen":
            from .._compat.dynamo.measuring import freeze_in_inductor

            freeze_in_inductor()
            return torch.compile(model)
        case "firesteel-frozen":
            return torch.compile(model, backend="firesteel", options={"freeze": True})
        case "firesteel-no-reuse":
            return torch.compile(model, backend="firesteel", options={"reuse_blocks": False})
        case "firesteel.compile":
            from ..regions import compile

            return compile(model, **settings)
    return torch.compile(model, backend=contender, **settings)


def _per_layer(model: "Module") -> Callable[..., object]:
    for layer in _layers_of(model):
        layer.compile()
    return model


def _with_nested_regions(model: "Module") -> Callable[..., object]:
    import torch

    for kind in {type(layer) for layer in _layers_of(model)}:
        kind.forward = torch.compiler.nested_compile_region(kind.forward)
    return torch.compile(model)


def _precompiled(model: "Module") -> Callable[..., object]:
    """Load what an earlier process has captured beside Inductor's cache, or else capture it."""
    from torch.compiler import keep_tensor_guards_unsafe, precompile

    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    source, kernels = folder / "precompiled.py", folder / "precompiled.cache"
    if source.exists():
        loaded = precompile.load(source, kernels)
        return lambda *args, **kwargs: loaded(model, args, kwargs)

    # It cannot store the other guards of a Hugging Face model.
    tracer = precompile.DynamoTracer(keep_tensor_guards_unsafe, require_no_risky_drops=False)

    def capture(*args: object, **kwargs: object) -> object:
        with precompile.capture(
            _call, artifact_path=source, cache_path=kernels, tracer=tracer
        ) as captured:
            return captured(model, args, kwargs)

    return capture


def _call(model: "Module", args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return model(*args, **kwargs)


def _layers_of(model: "Module") -> list["Module"]:
    if not (layers := list(_repeated_layers(model))):
        raise ValueError("the model has no list of layers of one class")
    return layers


def _repeated_layers(module: "Module") -> Iterator["Module"]:
    """Pick as a user would: the members of the innermost lists that hold one class."""
    from torch import nn

    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if is_list and len(children) > 1 and len({type(child) for child in children}) == 1:
        for child in children:
            # A stage holds layers, as in a ConvNeXt. A lone `Linear` is no layer.
            inner = [layer for layer in _repeated_layers(child) if any(layer.children())]
            yield from inner or [child]
    else:
        for child in children:
            yield from _repeated_layers(child)
