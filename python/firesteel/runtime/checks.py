"""What programs call to check numbers that tracing could not."""

import builtins

import torch


def require_order(numbers: tuple[int, ...], error: str, message: str) -> None:
    if sorted(numbers) != list(numbers):
        raise getattr(builtins, error)(message)


def require_range(number: float, low: float, high: float, dtype: torch.dtype) -> None:
    """Raises if a number overflows a type. ATen decides, since it lets some of them pass."""
    if not low <= number <= high:
        torch.full((2,), number, dtype=dtype, device="cpu")
