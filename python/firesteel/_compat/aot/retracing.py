"""Tracing a function on the fake tensors of a graph that is being compiled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx


def retrace(
    function: Callable[..., Any], examples: Sequence[Any], rewrites: Mapping[Any, Any]
) -> GraphModule:
    """A functional ATen graph, with metadata."""
    mode = detect_fake_mode(examples)
    assert mode is not None
    with mode, enable_python_dispatcher(), torch.no_grad():
        return make_fx(torch.func.functionalize(function), dict(rewrites))(*examples)
