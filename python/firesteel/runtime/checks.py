"""What launchers call to check numbers that tracing could not."""

import builtins

import torch


def require_order(numbers: tuple[int, ...], error: str, message: str) -> None:
    if sorted(numbers) != list(numbers):
        raise getattr(builtins, error)(message)


def require_range(number: float, low: float, high: float, dtype: torch.dtype) -> None:
    """Outside the type's range ATen decides, since it lets an infinity pass and some integers."""
    if not low <= number <= high:
        torch.full((2,), number, dtype=dtype, device="cpu")
