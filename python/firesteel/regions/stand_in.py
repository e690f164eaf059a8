"""The copy of a layer that Dynamo traces in place of the real one.

Tracing a copy leaves no doubt about which tensors belong to the layer: whatever the trace reaches
by another way is the same for every layer.
"""

import types
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from .._compat.dynamo_calls import HOOK_TABLES

CONTAINERS = (list, tuple, dict, OrderedDict)
# The dicts in which a module keeps its parts.
TABLES = ("_modules", "_parameters", "_buffers", *HOOK_TABLES)


def contents(value: Any) -> dict[Any, Any]:
    """The attributes of a module, or the items of a container."""
    if isinstance(value, nn.Module):
        return vars(value)
    return value if isinstance(value, dict) else dict(enumerate(value))


def parts_of(layer: nn.Module) -> Iterator[Any]:
    """The layer, the modules and containers in it, and everything that these hold."""
    seen = set()
    todo: list[Any] = [layer]
    while todo:
        part = todo.pop()
        yield part
        if (isinstance(part, nn.Module) or type(part) in CONTAINERS) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, nn.Module) or part:
                todo.extend(contents(part).values())


class StandIn:
    """Modules, their methods, tensors and containers of these are copied. All else is shared."""

    def __init__(self, layer: nn.Module, foreign: Collection[int]) -> None:
        """`foreign` has the `id` of modules that are no part of the layer, if it holds them."""
        self._foreign = {*foreign} - {id(module) for module in layer.modules()}
        self._copies: dict[int, Any] = {}
        self.tensors: list[torch.Tensor] = []
        self.module: nn.Module = self._copy(layer)
        # The `id` of every part that is a copy.
        self.own = {id(copy) for address, copy in self._copies.items() if id(copy) != address}

    def _copy(self, value: Any, always: bool = False) -> Any:
        copies = self._copies
        if id(value) in copies:
            return copies[id(value)]
        if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
            copies[id(value)] = _alias(value)
            self.tensors.append(copies[id(value)])
        elif isinstance(value, nn.Module) and id(value) not in self._foreign:
            module = copies[id(value)] = object.__new__(type(value))
            for name, item in vars(value).items():
                vars(module)[name] = self._copy(item, always=name in TABLES)
        elif type(value) is types.MethodType and isinstance(value.__self__, nn.Module):
            if (owner := self._copy(value.__self__)) is not value.__self__:
                copies[id(value)] = types.MethodType(value.__func__, owner)
        elif type(value) in CONTAINERS:
            copies[id(value)] = value  # This ends the walk if a container holds itself.
            items = {key: self._copy(item) for key, item in contents(value).items()}
            if always or any(items[key] is not item for key, item in contents(value).items()):
                made = items if isinstance(value, dict) else items.values()
                copies[id(value)] = type(value)(made)
        return copies.get(id(value), value)

    def release(self) -> None:
        """Let go of the real layer's memory. The guards keep the stand-in itself alive."""
        for tensor in self.tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()):
        alias = tensor.detach()
        if isinstance(tensor, nn.Parameter):
            alias = nn.Parameter(alias, tensor.requires_grad)
        else:
            alias.requires_grad_(tensor.requires_grad)
    vars(alias).update({k: v for k, v in vars(tensor).items() if not k.startswith("_dynamo")})
    return alias
