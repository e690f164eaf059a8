"""What running code needs of torch: cheap ways to allocate, to view, to be called and profiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

_guards = torch._C._dynamo.guards

# (sizes, strides, dtype), without the dispatcher.
empty_strided_cpu = _guards._empty_strided_cpu  # type: ignore[attr-defined]
# (tensor, sizes, strides, offset from the tensor's own), unknown to autograd.
reinterpret = _guards._reinterpret_tensor  # type: ignore[attr-defined]
# (tensor, sizes, strides). Strides that address nothing may differ.
assert_layout = _guards.assert_size_stride
# Some gradients, such as that of `sgn`, are zeros with sizes and strides but no memory.
is_unallocated_zeros = torch.Tensor._is_zerotensor
without_autocast = torch._C._DisableAutocast
profiler_range = torch._C._profiler._RecordFunctionFast


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that computes its ops in Python."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


# Takes a list of tensors. The public function puts a Python frame around it.
increment_versions: Callable[[list[Any]], None] = torch._C._increment_version


def bare_function(function: object) -> object:
    """Skips the Python frame that an operator puts around its C++ function."""
    return function._op if type(function) is torch._ops.OpOverload else function


def backward_keeps_graph() -> bool:
    """Whether the backward that is running was asked to retain the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def mark_boxed(function: object) -> None:
    """Tell AOTAutograd that the function takes one list of its arguments."""
    function._boxed_call = True  # type: ignore[attr-defined]
