"""The user's code that tracing runs for a custom op or a Triton kernel."""

import sys
from typing import Any

import torch
from torch._library import simple_registry
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from .registrations import foreign_keys

# Tracing runs no kernel that is registered for these. `debug` stands for the schema.
_NEVER_TRACED = frozenset({"debug", "CPU", "CUDA", "CompositeExplicitAutograd"})
_TRACED_FIELDS = ("_abstract_fn", "_setup_context_fn", "_backward_fn", "_vmap_fn")


def is_defined_by_code(value: object) -> bool:
    return isinstance(value, OpOverload | OpOverloadPacket | CustomOpDef) or is_triton_kernel(value)


def is_triton_kernel(value: object) -> bool:
    library = sys.modules.get("triton.runtime.jit")
    return library is not None and isinstance(value, library.KernelInterface)


def operator_of(value: object) -> object:
    """Give the operator that a `custom_op` decorator has returned a wrapper of."""
    return value._opoverload if isinstance(value, CustomOpDef) else value


def traced_parts(op: Any) -> list[object] | None:
    """List what decides the trace of a custom op. None if Python cannot get at some of it."""
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if not isinstance(op, OpOverload):
        return None
    name, entry = op.name(), simple_registry.singleton.find(op.name())
    rules = [*entry.torch_dispatch_rules._data.items()]
    parts = [str(op._schema), [*map(str, op.tags)], getattr(entry, "effect", None) is None]
    if (definition := OPDEFS.get(name)) is not None and definition._opoverload is op:
        fields = [getattr(definition, field) for field in _TRACED_FIELDS]
        casts = [value for key, value in vars(definition).items() if "autocast" in key]
        # A function of `torch.library` registers with the definition, if there is one.
        return [*parts, *fields, *casts, [*definition._torch_dispatch_fns.items()]]
    fakes = [kernel.func for kernel in entry.fake_impl.kernels]
    traced = set(foreign_keys(name)) - _NEVER_TRACED - ({"Meta"} if fakes else set())
    if traced or op.py_kernels.keys() - {torch.DispatchKey.Meta}:
        return None
    return [*parts, fakes, rules]


def kernel_parts(kernel: Any) -> list[object]:
    """List what decides the trace of a user's Triton kernel. Its launch is Triton's own."""
    settings = []
    while not hasattr(kernel, "arg_names") or hasattr(getattr(kernel, "fn", None), "arg_names"):
        settings += [str(config) for config in getattr(kernel, "configs", ())]
        settings += [*getattr(kernel, "values", {}).items()]  # Those of `triton.heuristics`.
        kernel = kernel.fn
    # In the interpreter a kernel is a plain function.
    return [settings, kernel.cache_key if hasattr(kernel, "cache_key") else kernel.fn]


def kernel_home(kernel: Any) -> tuple[str, str] | None:
    """Give the module and the name under which every process finds this kernel, if any."""
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    module, name = function.__module__, function.__name__
    return (module, name) if getattr(sys.modules.get(module), name, None) is kernel else None
