"""The order of a tensor's dims in memory, and inserting the copies that give a node that order.

What is inserted has no metadata until the next `FakeUpdater.update`.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .metadata import same_sizes
from .provenance import inherited_meta

aten = torch.ops.aten


def same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two tensors of one shape surely agree in all strides that address something."""
    dims = _long_dims(first)
    return same_sizes([first.stride(dim) for dim in dims], [second.stride(dim) for dim in dims])


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Tell whether that is certain, without a guard."""
    step: int | torch.SymInt = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step = step * size
    return True


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """List all dims, outermost first, if the elements certainly fill a range once."""
    left, step = _long_dims(tensor), 1
    order: list[int] = []
    while left:
        dim = next((d for d in left if statically_known_true(tensor.stride(d) == step)), None)
        if dim is None:
            return None
        left.remove(dim)
        order.insert(0, dim)
        step *= tensor.shape[dim]
    return [dim for dim in range(tensor.dim()) if dim not in order] + order


def _long_dims(tensor: torch.Tensor) -> list[int]:
    if statically_known_true(tensor.numel() == 0):
        return []
    return [dim for dim, size in enumerate(tensor.shape) if not statically_known_true(size <= 1)]


def copy_in_order(node: Node, order: list[int]) -> Node:
    """Insert a copy of `node` whose `dense_order` is `order`."""
    permuted = call_on(aten.permute.default, node, order)
    copied = call_on(aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return call_on(aten.permute.default, copied, [order.index(dim) for dim in range(len(order))])


def copy_with_strides(node: Node) -> Node:
    """Insert a copy of `node` that has the same strides, gaps included."""
    if dense_order(node.meta["val"]) is None:
        return call_on(aten.copy.default, node, node)
    return call_on(aten.clone.default, node)


def call_on(op: Any, source: Node, *args: Any, **kwargs: Any) -> Node:
    """Insert a call that comes from the same line as its first argument."""
    result = source.graph.call_function(op, (source, *args), kwargs)
    result.meta = inherited_meta(source)
    return result
