"""The state outside a graph that decides what the graph compiles to."""

import uuid
from collections.abc import Iterable

import torch

from .. import extensions
from .._compat import global_state
from ..cache.patches import patches_digest
from ..options import Options


def ambient_key(options: Options, device_types: Iterable[str]) -> bytes:
    """For this process. Under code that cannot be named, no two keys are equal."""
    patches, additions = patches_digest(), extensions.fingerprint()
    code = uuid.uuid4() if patches is None or additions is None else (patches, additions)
    return settings_key(options, device_types) + repr(code).encode()


def portable_ambient_key(options: Options, device_types: Iterable[str]) -> bytes | None:
    """The same, or None where another process could not tell whether its state is equal."""
    patches, additions = patches_digest(), extensions.fingerprint()
    if patches is None or additions is None or not _allows_disk_cache():
        return None
    return settings_key(options, device_types) + repr((patches, additions)).encode()


def settings_key(options: Options, device_types: Iterable[str]) -> bytes:
    """The part that is quick to read. Kernels ask for the thread count each time they run."""
    state = (
        options,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        global_state.autocast_state(sorted({"cpu", *device_types})),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_default_dtype(),
        global_state.flushes_denormals(),
        global_state.kernel_choices(),
        global_state.aot_autograd_settings(),
        [(id(hook), hook.code) for hook in global_state.inlined_saved_tensor_hooks()],
        torch.compiler.config.cache_key_tag,
    )
    return repr(state).encode()


def _allows_disk_cache() -> bool:
    """False also when the state holds the user's functions, which no other process can name."""
    return not (
        torch.compiler.config.force_disable_caches
        or global_state.ranks_compile_in_step()
        or global_state.inlined_saved_tensor_hooks()
        or any(callable(value) for value in global_state.aot_autograd_settings().values())
    )
