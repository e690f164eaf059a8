"""Questions about example inputs, real or fake, that add no guard."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Any size over 1 keeps strides in their order.
_UNKNOWN_SIZE = 2


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor and, if it is a wrapper subclass, the tensors inside it."""
    found = [tensor]
    for outer in found:
        if is_traceable_wrapper_subclass(outer):
            inner = (getattr(outer, name) for name in outer.__tensor_flatten__()[0])
            found.extend(x for x in inner if isinstance(x, torch.Tensor))
    return found


def storage_of(value: Any) -> int | None:
    """A number that tensors share when they share memory. None for what has no plain memory."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    if is_traceable_wrapper_subclass(value) or not torch._C._has_storage(value):
        return None
    return value.untyped_storage()._cdata


def example_size(size: Any) -> int:
    """Its value in this call, or a plausible one if it depends on a tensor's data."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return size.node.hint
    known = size.node.shape_env.backed_var_to_val
    expression = size.node.expr
    return int(expression.subs({s: known.get(s, _UNKNOWN_SIZE) for s in expression.free_symbols}))


def belongs_to_a_trace(value: Any) -> bool:
    return isinstance(value, (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool))
