"""Finds the built-in lowering for a node."""

import torch
from torch.fx import Node

from .._compat.ops.operators import is_operator, operator_path, schema_of
from .._compat.ops.registrations import has_replaced_kernel
from ..ir.plan import leaves
from .draft import is_plain
from .op import Lowering
from .ops import ANY_TENSORS, OTHER_TENSORS, PLAIN_TENSORS


def find_lowering(node: Node) -> Lowering | None:
    if has_replaced_kernel(node.target):
        return None
    for name in names_of(node.target):
        if name in ANY_TENSORS:
            return ANY_TENSORS[name]
        if name in PLAIN_TENSORS:
            are_plain = all(map(is_plain, tensors_of(node)))
            return PLAIN_TENSORS[name] if are_plain else OTHER_TENSORS.get(name)
    return None


def names_of(target: object) -> list[str]:
    """Returns the names that its lowering may be filed under, the more exact first."""
    path = operator_path(target)
    if path is None:
        return []
    packet = f"{path[0]}::{path[1]}"
    # A packet's lowering is not for its overloads that write to an `out` argument.
    if is_operator(target) and any(parameter.is_out for parameter in schema_of(target).arguments):
        return [f"{packet}.{path[-1]}"]
    return [f"{packet}.{path[-1]}", packet]


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Examples of those that it takes and returns."""
    examples = [source.meta.get("val") for source in (node, *node.all_input_nodes)]
    return [example for example in leaves(examples) if isinstance(example, torch.Tensor)]
