"""What launchers call to end a collective."""

import torch


def wait(result: torch.Tensor, *held: torch.Tensor) -> None:
    """`held` is what the collective reads. Being named here keeps it from reuse until now."""
    torch.ops._c10d_functional.wait_tensor.default(result)
