"""Sending the calls of modules elsewhere, in one thread, without touching any module."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from ..patches import Patch

# Gives what to call in place of a module and its hooks, or None to leave it alone.
Diversion = Callable[[nn.Module], Callable[..., Any] | None]

current_diversion: ContextVar[Diversion | None] = ContextVar("diversion", default=None)


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Do what a diverted call stands for."""
    return module._call_impl(*args, **kwargs)


class _DivertedCall:
    """A module asks its class for this when it is called, unless its `compile` has set one."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        diversion = current_diversion.get()
        if diversion is None or module is None or not _is_plain_call():
            return None
        return diversion(module)


@functools.cache
def allow_diversions() -> None:
    """Guards can see this change, so it is made before they are, and it stays."""
    skip_code(_DivertedCall.__get__.__code__)
    skip_code(_is_plain_call.__code__)
    Patch.COMPILED_CALL.for_good(_DivertedCall())


def _is_plain_call() -> bool:
    """Whether no tracer or transform is looking on, and nothing will run the call again.

    A checkpoint runs it again in the backward, where it has to save and draw just what it did.
    """
    return not (
        get_eval_frame_callback() not in (None, False)
        or torch.jit.is_tracing()
        or is_fx_symbolic_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or torch._C._current_graph_task_id() != -1
        # As in the `forward` of an `autograd.Function`.
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )
