"""Letting Dynamo trace the calls of `nn.LSTM` and `nn.GRU` that firesteel runs as fast as eager.

Any other still breaks the graph, and runs eagerly.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._dynamo import config
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

from ..patches import Patch, rewrites_restored

aten = torch.ops.aten

# torch 2.11 cannot trace the last, and comes to it once it has got past a recurrent module.
_OPS = (
    aten.lstm.input,
    aten.lstm.data,
    aten.gru.input,
    aten.gru.data,
    aten._pad_packed_sequence.default,
)
_TRACED_KEYS = (torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd)
_TRACED_TYPES = (FakeTensor, FunctionalTensor)
_FORWARDS = (nn.LSTM.forward.__code__, nn.GRU.forward.__code__)


@contextmanager
def recurrent_layers_traced() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(Patch.WRAP_MODULE.around(_wrap_module))
        for op in _OPS:
            for context in rewrites_restored(op):
                stack.enter_context(context)
            for key in _TRACED_KEYS:
                op.py_kernels[key] = functools.partial(_trace, op, op.py_kernels.get(key))
        yield


def _wrap_module(original: Callable[..., object], builder: Any, module: nn.Module) -> object:
    # The module's own frame is compiled only after its call has broken the graph.
    if not _is_suitable(module) or builder.tx.output.root_tx.f_code in _FORWARDS:
        return original(builder, module)
    with config.patch(allow_rnn=True):
        return original(builder, module)


def _is_suitable(module: nn.Module) -> bool:
    if type(module) is not nn.LSTM and type(module) is not nn.GRU:
        return False
    weights = [getattr(module, name, None) for name in module._flat_weights_names]
    are_current = all(x is y for x, y in zip(weights, module._flat_weights))
    are_plain = all(type(x) is nn.Parameter and _is_supported(x) for x in weights)
    return are_current and are_plain and not module.proj_size


def _is_supported(x: torch.Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype is torch.float32 and x.numel() != 0


def _trace(op: OpOverload, torchs: Callable[..., object] | None, *args: Any) -> object:
    from ..ops import onednn, recurrent

    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    are_plain = all(type(x) in _TRACED_TYPES and _is_supported(x) for x in tensors)
    is_transformed = any(map(is_functorch_wrapped_tensor, tensors))
    if are_plain and not (is_transformed or torch.is_autocast_enabled("cpu")):
        if op is aten.gru.input:
            return recurrent.gru(*args)
        if op is aten.lstm.input and onednn.is_enabled():
            hidden, cell = args[1]
            if hidden.shape[2] == cell.shape[2]:  # There is no projection.
                return recurrent.lstm(*args)
    if torchs and config.allow_rnn:
        return torchs(*args)
    raise UnsupportedOperatorException(op)
