"""What `torch.compile(...).aot_compile` asks of a backend."""

from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config

__all__ = ["SerializableCallable", "is_ahead_of_time"]


def is_ahead_of_time() -> bool:
    """Whether the backend is being called by `aot_compile`, which sets these for it."""
    return bool(config.strict_autograd_cache and config.bypass_autograd_cache_key)
