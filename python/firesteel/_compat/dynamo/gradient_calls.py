"""Letting Dynamo trace `torch.autograd.grad(..., create_graph=True)`, where that is safe.

Any other call of autograd still breaks the graph, and runs eagerly.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import TensorVariable
from torch._ops import HigherOrderOperator

from ..patches import Patch

# What is traced for these is not differentiable twice.
RECURRENT_FUNCTIONS = (torch.lstm, torch.gru)


def gradient_calls_traced(
    before: Callable[[object, str], None] | None,
) -> AbstractContextManager[object]:
    """`before` hears that the graph is about to need autograd's record of all its ops."""

    def torch_call(original: Callable[..., object], self: Any, tx: Any, *call: Any) -> object:
        if self.value is not torch.autograd.grad or not _creates_graph(tx, *call):
            return original(self, tx, *call)
        if before is not None:
            before(tx, "the model calls torch.autograd.grad")
        if not _sees_all_of_history(tx, *call):
            return original(self, tx, *call)
        with config.patch(trace_autograd_ops=True):
            return original(self, tx, *call)

    return Patch.TORCH_CALL.around(torch_call)


def _creates_graph(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    setting = kwargs.get("create_graph")
    is_plain = tx.output.is_root_tracer() and "is_grads_batched" not in kwargs
    if setting is None or not is_plain or not setting.is_python_constant():
        return False
    return setting.as_python_constant() is True


def _sees_all_of_history(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the trace gives eager's gradients. Guards keep that true, which Dynamo's do not."""
    for node in tx.output.graph.nodes:
        if isinstance(node.target, HigherOrderOperator) or node.target in RECURRENT_FUNCTIONS:
            return False
    asked = (args[1] if len(args) > 1 else kwargs["inputs"]).realize()
    variables = [asked] if isinstance(asked, TensorVariable) else getattr(asked, "items", None)
    if not isinstance(variables, list):
        return False
    sources = {variable.realize().source for variable in variables}
    for given in tx.output.graphargs:
        x, source = given.example, given.source
        if not isinstance(x, torch.Tensor) or not x.requires_grad:
            continue
        # The gradient of one variable might go on to another, outside the graph.
        if (not x.is_leaf and len(variables) > 1) or (source in sources and x._backward_hooks):
            return False
        if not isinstance(x, torch.nn.Parameter):
            install_guard(AttrSource(source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH))
        if source in sources and x._backward_hooks is None:
            hooks = AttrSource(source, "_backward_hooks")
            install_guard(hooks.make_guard(GuardBuilder.CONSTANT_MATCH))
    return True
