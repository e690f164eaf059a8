"""What a tensor subclass needs from the dispatcher."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._decomp import meta_table
from torch._dynamo.convert_frame import compile_lock
from torch._library.custom_ops import _maybe_get_opdef
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule as GraphModuleWithoutCode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

from ..patches import Patch

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "GraphModuleWithoutCode",
    "OpOverload",
    "ShapeEnv",
    "compile_lock",
]

make_wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
forbid_raw_access = torch._C._set_storage_data_ptr_access_error_msg
set_conj = torch._C._set_conj
set_neg = torch._C._set_neg

DEPENDS_ON_DATA = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
)
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_LAZY_BITS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)


def is_composite(op: OpOverload) -> bool:
    """Whether eager runs it as a sequence of other ops."""
    name, has_kernel = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and has_kernel(name, _COMPOSITE) and not has_kernel(name, DispatchKey.CPU)


def run_composite(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    # `op.decompose` prefers the Python rewrites that tracing uses, which are not eager's.
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def has_shape_rule(op: OpOverload) -> bool:
    if definition := _maybe_get_opdef(op):
        return definition._abstract_fn is not None
    name = op.name()
    return op in meta_table or (
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "Meta")
    )


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[str]:
    """Name the arguments that an op writes, with the statistics that batch norm leaves out."""
    facts = torch._C._SchemaInfo(op._schema)
    return frozenset(a.name for a in op._schema.arguments if facts.is_mutable(a.name))


def take_metadata(wrapper: torch.Tensor, source: torch.Tensor) -> None:
    """Change a wrapper's sizes, strides and dtype. It stays the same tensor to autograd."""
    with no_dispatch():
        torch._C.TensorBase.data.__set__(wrapper, source)  # type: ignore[attr-defined]


def apply_to_tensors(
    module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Replace each tensor as `Module.to` does, so recurrent modules find their weights again."""
    module._apply(function)


def tensors_in(storage: torch.UntypedStorage) -> int:
    """Count a storage's tensors, with those that only a NumPy array or a DLPack capsule holds."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def mark_as_parameter(tensor: torch.Tensor) -> None:
    tensor._is_param = True


@contextmanager
def resolving_bits() -> Iterator[None]:
    """Have kernels heed that a tensor is conjugated, which in `__torch_dispatch__` they do not."""
    with ExitStack() as stack:
        for key in _LAZY_BITS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@contextmanager
def pristine_state() -> Iterator[None]:
    """Run as in a new thread under `no_grad`: no mode, no autocast and no dispatch under way."""
    with ExitStack() as stack:
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        while torch._C._len_torch_function_stack():
            mode = torch._C._pop_torch_function_stack()
            stack.callback(torch._C._push_on_torch_function_stack, mode)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._ForceDispatchKeyGuard(*_first_keys()))
        yield


@functools.cache
def _first_keys() -> tuple[DispatchKeySet, DispatchKeySet]:
    def read() -> tuple[DispatchKeySet, DispatchKeySet]:
        included = torch._C._dispatch_tls_local_include_set()
        return included, torch._C._dispatch_tls_local_exclude_set()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result()


def quiet_fake_errors() -> AbstractContextManager[object]:
    """Keep fake tensors from logging each error that they raise."""
    return Patch.FAKE_ERRORS.to(True)
