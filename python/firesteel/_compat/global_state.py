"""The switches in torch that change what a graph is traced or compiled to."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import NamedTuple

import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import utils as aot_utils
from torch.nn import attention


def autocast_state(device_types: Iterable[str]) -> dict[str, tuple[bool, torch.dtype]]:
    """Read whether autocast is on, and its dtype, for the CPU and these devices."""
    # The dtype counts while autocast is off: a region in the graph may turn it on and name none.
    return {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cpu", *device_types)
        if torch.amp.is_autocast_available(device)
    }


class TracingModes(NamedTuple):
    """The modes around a call that decide which ops are traced for it."""

    autocasts: Mapping[str, tuple[bool, torch.dtype]]
    attention_kernels: tuple[str, ...]
    default_dtype: torch.dtype

    @classmethod
    def current(cls, device_types: Iterable[str]) -> "TracingModes":
        kernels = tuple(x.name for x in attention._cur_sdpa_kernel_backends(with_priority=True))
        return cls(autocast_state(device_types), kernels, torch.get_default_dtype())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device, (is_on, dtype) in self.autocasts.items():
                stack.enter_context(torch.autocast(device, dtype, is_on, cache_enabled=False))
            kernels = [getattr(attention.SDPBackend, name) for name in self.attention_kernels]
            stack.enter_context(attention.sdpa_kernel(kernels, set_priority=True))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            yield


def any_autocast_is_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def kernel_choices() -> dict[str, object]:
    """Read what picks the kernel, and so the ops and the strides, of attention and convolution."""
    cuda = torch.backends.cuda
    return {
        "flash_sdp": cuda.flash_sdp_enabled(),
        "mem_efficient_sdp": cuda.mem_efficient_sdp_enabled(),
        "math_sdp": cuda.math_sdp_enabled(),
        "cudnn_sdp": cuda.cudnn_sdp_enabled(),
        "overrideable_sdp": torch._C._get_overrideable_sdp_enabled(),
        "sdp_priority": torch._C._get_sdp_priority_order(),
        "math_sdp_in_half": cuda.fp16_bf16_reduction_math_sdp_allowed(),
        "cudnn": torch._C._get_cudnn_enabled(),
        "cudnn_deterministic": torch._C._get_cudnn_deterministic(),
        "mkldnn": torch._C._get_mkldnn_enabled(),
        "nnpack": torch._C._get_nnpack_enabled(),
        # `get_float32_matmul_precision` raises once the newer switches have been used.
        "cuda_matmul_precision": torch._C._get_fp32_precision_getter("cuda", "matmul"),
        "mkldnn_matmul_precision": torch._C._get_fp32_precision_getter("mkldnn", "matmul"),
        "mkldnn_conv_precision": torch._C._get_fp32_precision_getter("mkldnn", "conv"),
    }


def cpu_float32_is_exact() -> bool:
    """Whether neither matmuls nor convolutions may round float32 operands to a narrower type."""
    modes = {torch._C._get_fp32_precision_getter("mkldnn", op) for op in ("matmul", "conv")}
    return modes <= {"none", "ieee"}


def aot_autograd_settings() -> dict[str, object]:
    names = functorch_config._config  # type: ignore[attr-defined]
    return {name: getattr(functorch_config, name) for name in names}


def backward_autocast() -> object:
    """Choose backward's autocast. torch's default, forward's, would undo each float32 island."""
    setting = functorch_config.backward_pass_autocast
    return "off" if setting == "same_as_forward" else setting


def ranks_compile_in_step() -> bool:
    """Whether compiling runs a collective, which a rank with a cache hit would never join."""
    return functorch_config._sync_decision_cross_ranks


def inlined_saved_tensor_hooks() -> tuple[torch.fx.GraphModule, ...]:
    """Get the pack and unpack hooks, if AOTAutograd is going to trace them into the graphs."""
    hooks = aot_utils.top_saved_tensors_hooks()
    return tuple(hooks) if aot_utils.saved_tensors_hooks_are_inlineable(hooks) else ()


def flushes_denormals() -> bool:
    """Whether `torch.set_flush_denormal` is on in this thread. Python's own floats obey it too."""
    return sys.float_info.min / 2 == 0


def operator_namespaces() -> tuple[ModuleType | type, ...]:
    """List where, beside `torch` itself, tracing finds the functions that it calls on tensors."""
    public = torch.Tensor, torch.nn.functional, torch.functional, torch.linalg, torch.special
    return *public, torch.fft, torch._VF, torch._C._nn


@functools.cache
def operator_function_names() -> frozenset[str]:
    """Name the functions in `torch` that are ops, unlike `torch.load`."""
    return frozenset({*dir(torch._C._VariableFunctions), *torch.functional.__all__})
