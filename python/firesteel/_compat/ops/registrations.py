"""Tells the operators and kernels that torch ships from those that others have registered."""

import os
import re

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

_TORCH = os.path.dirname(torch.__file__) + os.sep
# The functions in it register on behalf of any caller, and name this file as the place.
_ON_BEHALF = _TORCH + "library.py"
_REGISTRATION = re.compile(r"^(\w+)(?:\[alias\])?: .*?registered at (.*?):\d+(?: ::|$)", re.M)
_TORCH_SOURCES = re.compile(r"(^|/)(aten/src|torch/csrc)/")
_OTHER_DEVICES = re.compile(r"PrivateUse|XLA|HPU|MPS|XPU|MTIA|MAIA|Lazy")
_KERNEL_KEYS = ("CPU", "CUDA", "Autograd", "AutogradCPU", "AutogradCUDA")


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def is_shipped(namespace: str, name: str) -> bool:
    """Whether torch itself defines and implements every overload, so its version pins them."""
    qualified = f"{namespace}::{name}"
    schemas = torch._C._jit_get_schemas_for_operator(qualified)
    if (definition := OPDEFS.get(qualified)) is not None:
        # `triton_op` wraps the user's function in one of torch's, and makes it the shape rule.
        functions = filter(None, (definition._init_fn, definition._abstract_fn))
        codes = [getattr(function, "__code__", None) for function in functions]
        if not all(code is not None and is_in_torch(code.co_filename) for code in codes):
            return False
    overloads = [f"{qualified}.{schema.overload_name}".rstrip(".") for schema in schemas]
    return bool(overloads) and not any(map(foreign_keys, overloads))


def replaced_kernels() -> list[str]:
    """List the ATen overloads, such as `aten::add.Tensor`, that were given a kernel in Python."""
    given = [x for x in torch.library._impls if x[:5] == "aten/" and not x.endswith("/Meta")]
    overloads = {f"aten::{entry.split('/')[1]}" for entry in given}
    return sorted(filter(foreign_keys, overloads))


def has_replaced_kernel(operator: object) -> bool:
    """Whether eager runs somebody else's CPU or CUDA kernel for this ATen op."""
    if not isinstance(operator, OpOverload):
        return False
    entry, given = operator.name().replace("::", "/"), torch.library._impls
    if not entry.startswith("aten/") or given.isdisjoint(f"{entry}/{x}" for x in _KERNEL_KEYS):
        return False
    return bool(foreign_keys(operator.name()))


def foreign_keys(overload: str) -> list[str]:
    """List the dispatch keys that were registered outside torch. `debug` stands for the schema."""
    return [
        key
        for key, file in _REGISTRATION.findall(torch._C._dispatch_dump(overload))
        if not _is_torchs(overload, key, file) and not _OTHER_DEVICES.search(key)
    ]


def _is_torchs(overload: str, key: str, file: str) -> bool:
    if file == _ON_BEHALF:
        # torch gives its collectives their derivatives in this way.
        return key in ("Autograd", "Meta") and not overload.startswith("aten::")
    return is_in_torch(file) or bool(_TORCH_SOURCES.search(file))


def is_from_torch_ops(value: object) -> bool:
    """Whether it is an operator, a packet of them or a namespace of `torch.ops`."""
    return type(value).__module__ == "torch._ops"
