from collections.abc import Sequence

__all__ = ["backward", "forward"]

def forward(sizes: tuple[int, int, int], reverse: bool, addresses: Sequence[int]) -> None:
    """Run a layer of this length, batch and width. `rust/src/lstm/` says what the arrays are."""

def backward(sizes: tuple[int, int, int], reverse: bool, addresses: Sequence[int]) -> None:
    """Run its backward, up to the gradients of its gates."""
