"""Which scatters a GPU can leave to its atomics."""

import torch

_ATOMIC_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


def commutes(combine: str | None, dtype: torch.dtype, deterministic: bool) -> bool:
    """Whether colliding points may arrive in any order, as they do in eager's CUDA kernels."""
    if combine is None:
        return not deterministic
    if combine == "mul" or dtype not in _ATOMIC_TYPES:
        return False
    return not (deterministic and dtype.is_floating_point)
