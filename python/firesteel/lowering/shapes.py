"""Sizes and coordinates, for the lowerings that move data.

Tracing does not check every op's arguments against each other, and a kernel trusts its sizes. So a
lowering states here what it relies on.
"""

import itertools
from collections.abc import Iterable, Sequence

import torch

from .._core.index import dot, evaluate, proves_le
from ..ir.kernel import Failure, Index
from ..ir.layout import contiguous_strides, row_major
from ..ir.plan import Call, View
from ..runtime.checks import require_order
from .draft import Decline
from .op import Op


def require_ordered(op: Op, numbers: Sequence[Index], error: str = "RuntimeError") -> None:
    """Requires each to be at most the next. What is not proved is checked at run time."""
    pairs = list(itertools.pairwise(numbers))
    if any(proves_le(high + 1, low) for low, high in pairs):
        raise Decline  # ATen words the error.
    if not all(proves_le(low, high) for low, high in pairs):
        failure = Failure(error, f"{op.target}: the sizes of its arguments do not fit")
        op.emit(Call(require_order, (tuple(numbers), *failure), {}, None, "glue", "", pure=False))


def require_sizes(
    op: Op, given: Sequence[Index], wanted: Sequence[Index], error: str = "RuntimeError"
) -> None:
    if len(given) != len(wanted):
        raise Decline
    for a, b in zip(given, wanted):
        if a != b:
            require_ordered(op, (a, b, a), error)


def require_broadcast(
    op: Op, given: Sequence[Index], wanted: Sequence[Index], error: str = "RuntimeError"
) -> None:
    if len(given) > len(wanted):
        raise Decline
    for a, b in zip(reversed(given), reversed(wanted)):
        if a != 1 and a != b:
            if not proves_le(2, a):
                raise Decline  # Whether it broadcasts depends on data.
            require_ordered(op, (a, b, a), error)


def broadcast_sizes(op: Op, a: Sequence[Index], b: Sequence[Index]) -> list[Index]:
    pairs = itertools.zip_longest(reversed(a), reversed(b), fillvalue=1)
    sizes = [second if first == 1 else first for first, second in pairs][::-1]
    require_broadcast(op, b, sizes)
    return sizes


def typical(op: Op, index: Index) -> int:
    """Evaluates an index in the example. This steers choices of speed, never of meaning."""
    return evaluate(index, op.draft.sizes.hints)


def position_type(count: Index) -> torch.dtype:
    """Returns the narrowest type worth using for numbers up to `count`."""
    return torch.int32 if proves_le(count, 2**31 - 1) else torch.int64


def like_result(op: Op, dtype: torch.dtype) -> View:
    """Allocates fresh memory in the layout of the op's result."""
    result = op.output()
    return op.draft.temporary(dtype, result.device, result.sizes, result.strides)


def replaced(items: Iterable[Index], dim: int, item: Index) -> list[Index]:
    changed = list(items)
    changed[dim] = item
    return changed


def at_least_1d(tensor: View) -> View:
    return tensor if tensor.rank else tensor.restrided([1], [1])


def unsqueezed(tensor: View, dim: int) -> View:
    sizes, strides = list(tensor.sizes), list(tensor.strides)
    sizes.insert(dim, 1)
    strides.insert(dim, 1)
    return tensor.restrided(sizes, strides)


def is_contiguous(tensor: View) -> bool:
    return tensor.has_strides(contiguous_strides(tensor.sizes))


def contiguous(op: Op, tensor: View) -> View:
    """Returns the tensor itself if it is contiguous, and else a copy that is."""
    if is_contiguous(tensor):
        return tensor
    return op.copy(op.temporary(tensor.sizes, tensor.dtype), tensor)


def ravel(coordinates: Sequence[Index], sizes: Sequence[Index]) -> Index:
    return dot(coordinates, row_major(sizes))


def unravel(position: Index, sizes: Sequence[Index]) -> list[Index]:
    if 0 in sizes:
        return [0] * len(sizes)
    return [position // step % size for size, step in zip(sizes, row_major(sizes))]
