"""A loop over chunks of rows, whose body is a loaded program."""

from collections.abc import Callable, Sequence

from torch import Tensor

# A product is made in so many parts, which bounds the memory that waits to be added.
_PARTS = 16


def in_chunks(
    body: Callable[[list[object]], object],
    rows: int,
    cut: Sequence[Tensor],
    shared: Sequence[object],
) -> None:
    """Call `body` with each chunk of the tensors in `cut`. It writes its results to its inputs."""
    count, start = len(cut[0]), 0
    while start < count:
        # The body's kernels take every size to be at least 2.
        end = count if count - start < rows + 2 else start + rows
        body([*[x[start:end] for x in cut], *shared])
        start = end


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the product of two matrices of a half type to a float32 one."""
    rows = -(-len(total) // (16 * _PARTS)) * 16
    for part, factor in zip(total.split(rows), left.split(rows)):
        part.add_(factor @ right)
