"""How each higher-order op calls its subgraphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def higher_order_name(target: object) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def subgraph_calls(target: object, args: Sequence[Any]) -> list[tuple[GraphModule, Sequence[Any]]]:
    """Each subgraph, and the values of its last placeholders. `args` holds fake tensors."""
    calls: list[tuple[Any, Sequence[Any]]] = []
    match higher_order_name(target):
        case "invoke_subgraph":
            calls = [(args[0], args[2:])]
        case "cond":
            calls = [(branch, args[3]) for branch in args[1:3]]
        case "switch":
            calls = [(branch, args[2]) for branch in args[1]]
        case "while_loop" | "while_loop_stack_output":
            calls = [(part, [*args[2], *args[3]]) for part in args[:2]]
        case "map_impl":
            calls = [(args[0], [*_rows(args[1]), *args[2]])]
        case "scan":
            calls = [(args[0], [*args[1], *_rows(args[2]), *args[3]])]
        case "associative_scan":
            calls = [(args[0], [*_rows(args[1]), *_rows(args[1]), *args[2]])]
        case "flex_attention":
            calls = [(args[3], args[7]), (args[4][-1], args[8])]
        case "flex_attention_backward":
            calls = [(args[7], args[12]), (args[8], args[12]), (args[9][-1], args[13])]
    return [call for call in calls if isinstance(call[0], GraphModule)]


def _rows(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.select_copy(tensor, 0, 0) for tensor in tensors]
