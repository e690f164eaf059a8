"""Questions about example inputs, real or fake, that add no guard."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Any size over 1 keeps strides in their order.
_UNKNOWN_SIZE = 2


def example_of(node: Node) -> Any:
    """Get the example of a node's result, in a graph of Dynamo's or of ATen ops."""
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val")


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """List a tensor and, if it is a wrapper subclass, the tensors inside it."""
    found = [tensor]
    for outer in found:
        found.extend(x for x in inner_values(outer) or () if isinstance(x, torch.Tensor))
    return found


def inner_values(tensor: object) -> list[object] | None:
    """List what a wrapper subclass holds. None for any other tensor."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def inner_names(tensor: object) -> Sequence[str]:
    """Name what a wrapper subclass holds."""
    return tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else []


def storage_of(value: object) -> int | None:
    """Identify a tensor's memory by a number. None for what has no plain memory."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return None
    if is_traceable_wrapper_subclass(value) or not torch._C._has_storage(value):
        return None
    return plain_storage(value)


def plain_storage(tensor: torch.Tensor) -> int:
    """Identify a plain tensor's memory, without the checks of `storage_of`."""
    return tensor.untyped_storage()._cdata


def may_overlap(tensors: list[torch.Tensor]) -> bool:
    """Whether AOTAutograd takes some of these real views of one storage to overlap."""
    return len(torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False)) > 1


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Find what a tensor is a view of, as far as autograd keeps track, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """Count the writes to a tensor and its views. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def example_size(size: int | torch.SymInt) -> int:
    """Get a size's value in this call, or a plausible one if it depends on a tensor's data."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    assert size.node.shape_env is not None
    known = size.node.shape_env.backed_var_to_val
    expression = size.node.expr
    return int(expression.subs({s: known.get(s, _UNKNOWN_SIZE) for s in expression.free_symbols}))


def follows_from_input_sizes(value: object) -> TypeGuard[torch.SymInt]:
    """Whether it is a symbolic integer that depends on no tensor's data."""
    return isinstance(value, torch.SymInt) and type(value.node.hint) is int


def fixed_number(value: object) -> int | float | None:
    """Get the value of a symbolic number that guards have fixed. None for anything else."""
    if not isinstance(value, torch.SymInt | torch.SymFloat) or value.node.is_nested_int():
        return None
    kind = int if isinstance(value, torch.SymInt) else float
    return kind(value.node.expr) if value.node.expr.is_number else None


def belongs_to_a_trace(value: object) -> bool:
    return isinstance(value, (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool))
