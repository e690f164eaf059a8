"""What torch knows about an operator."""

from collections.abc import Callable, Collection
from typing import TypeGuard

import torch
from torch._decomp import decomposition_table
from torch._dynamo.exc import TorchDynamoException
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDynamoException"]


def is_operator(target: object) -> TypeGuard[OpOverload]:
    return isinstance(target, OpOverload)


def operator_path(target: object) -> tuple[str, ...] | None:
    """Find an operator's path below `torch.ops`. None for what is no operator."""
    if isinstance(target, OpOverload):
        return (*target._schema.name.split("::"), target._overloadname)
    if isinstance(target, OpOverloadPacket):
        return tuple(target._qualified_op_name.split("::"))
    if isinstance(target, HigherOrderOperator):
        return ("higher_order", target.name())
    return None


def operator_name(target: object) -> str:
    """Name a node's target as `stats()` lists it: `aten.add.Tensor`, `higher_order.cond`."""
    path = operator_path(target)
    return ".".join(path) if path else getattr(target, "__qualname__", type(target).__name__)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def common_dtype(*operands: object) -> torch.dtype:
    """Find the type that eager compares these tensors and numbers in."""
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def torch_decompositions(names: Collection[str]) -> dict[OpOverload, Callable[..., object]]:
    """Get torch's rewrites of the named ATen packets and overloads into simpler ops."""
    return {
        op: rewrite
        for op, rewrite in decomposition_table.items()
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and (op.__name__ in names or op.__name__.partition(".")[0] in names)
    }
