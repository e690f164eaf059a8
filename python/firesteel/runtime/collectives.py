"""What programs call to end a collective."""

import torch


def wait(result: torch.Tensor, *held: torch.Tensor) -> None:
    """Waits for a collective. Being named in `held` keeps what it reads from reuse until now."""
    torch.ops._c10d_functional.wait_tensor.default(result)
