"""Tracing a function on the fake tensors of a graph that is being compiled."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, traceback
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx


def retrace(
    function: Callable[..., Any], examples: Sequence[Any], rewrites: Mapping[Any, Any]
) -> GraphModule:
    """A functional ATen graph, with metadata."""
    mode = detect_fake_mode(examples)
    assert mode is not None
    with mode, enable_python_dispatcher(), torch.no_grad():
        return make_fx(torch.func.functionalize(function), dict(rewrites))(*examples)


def trace_with_autograd(
    function: Callable[..., Any],
    examples: Sequence[Any],
    mode: FakeTensorMode,
    rewrites: Mapping[Any, Any],
) -> GraphModule:
    """Trace a function that calls autograd, to the ops that AOTAutograd would trace.

    The graph leaves out its writes to its inputs.
    """
    with ExitStack() as stack:
        for context in (
            *(tracing(TracingContext(mode)), mode, enable_python_dispatcher(), torch.enable_grad()),
            *(traceback.preserve_node_meta(), _use_lazy_graph_module(True)),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
            _disable_saved_tensors_hooks_during_tracing(),
        ):
            stack.enter_context(context)
        functional = dispatch_functionalize(
            function, FunctionalTensorMode(_allow_token_discovery=True)
        )
        return make_fx(functional, dict(rewrites))(*examples)
