"""The state outside a graph that decides what the graph compiles to."""

from collections.abc import Iterable

import torch

from .. import extensions
from .._compat import global_state
from ..options import Options


def ambient_key(options: Options, device_types: Iterable[str]) -> bytes:
    """The thread count is not in it: kernels ask for that each time they run."""
    state = (
        options,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        global_state.autocast_state(sorted({"cpu", *device_types})),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_default_dtype(),
        global_state.kernel_choices(),
        global_state.aot_autograd_settings(),
        [(id(hook), hook.code) for hook in global_state.inlined_saved_tensor_hooks()],
        torch.compiler.config.cache_key_tag,
        extensions.identity(),
    )
    return repr(state).encode()


def ambient_allows_disk_cache() -> bool:
    """False also when the state holds the user's functions, which no other process can name."""
    return not (
        torch.compiler.config.force_disable_caches
        or global_state.ranks_compile_in_step()
        or global_state.inlined_saved_tensor_hooks()
        or any(callable(value) for value in global_state.aot_autograd_settings().values())
    )
