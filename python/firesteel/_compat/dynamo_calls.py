"""Taking over module calls while Dynamo traces, for the backends that ask to."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

__all__ = ["CallHandler", "ModuleCall", "intercept_module_calls", "lookup_backend", "settings"]

# A Dynamo VariableTracker: what stands for a Python value during a trace.
Variable = Any


@dataclass(frozen=True, slots=True)
class ModuleCall:
    module: Variable
    args: list[Variable]
    kwargs: dict[str, Variable]
    checkpointed: bool
    # Traces the call as Dynamo would have, given a module, args and kwargs.
    trace: Callable[[Variable, list[Variable], dict[str, Variable]], Variable]


class CallHandler:
    """A backend of this class is offered every module call in the frames compiled for it."""

    def handle(self, tx: Any, call: ModuleCall) -> Variable | None:
        """Return the call's result, or None to have Dynamo trace it as usual."""
        raise NotImplementedError


def _offer(tx: Any, call: ModuleCall) -> Variable | None:
    wrapper = getattr(tx.output.compiler_fn, "_torchdynamo_orig_backend", None)
    backend = getattr(wrapper, "compiler_fn", None)
    return backend.handle(tx, call) if isinstance(backend, CallHandler) else None


@functools.cache
def intercept_module_calls() -> None:
    """Dynamo has no hook for this, so two of its methods are wrapped. Others see no change."""
    call_module = UnspecializedNNModuleVariable.call_function
    call_checkpoint = CheckpointHigherOrderVariable.call_function

    def module_call(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        def trace(module: Variable, args: Any, kwargs: Any) -> Variable:
            return call_module(module, tx, args, kwargs)

        result = _offer(tx, ModuleCall(self, list(args), kwargs, False, trace))
        return call_module(self, tx, args, kwargs) if result is None else result

    def checkpoint_call(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        def trace(module: Variable, args: Any, kwargs: Any) -> Variable:
            return call_checkpoint(self, tx, [module, *args], kwargs)

        result = None
        if args and isinstance(module := args[0].realize(), UnspecializedNNModuleVariable):
            result = _offer(tx, ModuleCall(module, list(args[1:]), kwargs, True, trace))
        return call_checkpoint(self, tx, args, kwargs) if result is None else result

    UnspecializedNNModuleVariable.call_function = module_call  # type: ignore[method-assign]
    CheckpointHigherOrderVariable.call_function = checkpoint_call  # type: ignore[method-assign]


def settings(recompiles: int, split_for_ddp: bool) -> AbstractContextManager[Any]:
    """Dynamo's configuration for the length of one call."""
    changes: dict[str, Any] = {
        "recompile_limit": max(config.recompile_limit, recompiles),
        "accumulated_recompile_limit": max(config.accumulated_recompile_limit, recompiles),
        # By default a hook that is added after the first call never runs.
        "skip_nnmodule_hook_guards": False,
    }
    if not split_for_ddp:
        changes["optimize_ddp"] = False
    return config.patch(changes)


def has_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module)[name] for name in HOOK_TABLES)


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, "_global" + name) for name in HOOK_TABLES)


HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
