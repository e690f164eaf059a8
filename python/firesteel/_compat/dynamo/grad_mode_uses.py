"""Marking where an `autograd.Function` sets or asks for the grad mode.

Dynamo traces its backward with gradients off, so `no_grad` leaves no node there. Under
`create_graph` it would matter.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Node

from ..patches import Patch
from .nodes import SET_GRAD_ENABLED

_MARK = "firesteel_uses_grad_mode"
_USES = (torch.no_grad, torch.set_grad_enabled, torch.inference_mode, torch.is_grad_enabled)


def marking_grad_mode_uses() -> list[AbstractContextManager[object]]:
    def call(original: Callable[..., object], self: Any, tx: Any, *rest: object) -> object:
        if any(self.value is use for use in _USES) and _is_in_a_function(tx.output.current_tracer):
            unchanged = (torch.is_grad_enabled(),)
            node = tx.output.create_node("call_function", SET_GRAD_ENABLED, unchanged, {})
            node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}
        return original(self, tx, *rest)

    return [Patch.TORCH_CALL.around(call), Patch.CONTEXT_CALL.around(call)]


def uses_grad_mode(node: Node) -> bool:
    return _MARK in (node.meta.get("custom") or {})


def _is_in_a_function(tracer: Any) -> bool:
    while tracer is not None and tracer.source_target != "autograd.Function":
        tracer = tracer.parent
    return tracer is not None
