"""How a module is called, and how `torch.compile` wraps one."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn

MODULE_CALL = nn.Module._call_impl.__code__
# The method by which `nn.DataParallel` copies a module for each device.
REPLICATE = nn.Module._replicate_for_data_parallel.__name__


def uncompiled(f: Callable[..., object]) -> Any:
    """Unwrap a result of `torch.compile`, and leave anything else as it is."""
    while isinstance(f, OptimizedModule):
        f = f._orig_mod
    return f if isinstance(f, nn.Module) else innermost_fn(f)
