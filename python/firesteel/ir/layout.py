"""Reasoning about strided layouts: whether they are dense, and which point lies at an address."""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import NamedTuple

from .._core.index import Expr, dot, maximum, proves_le, stride, variables
from .kernel import Index


class Layout(NamedTuple):
    """An index that is `offset` plus each loop times its stride, and visits no address twice."""

    loops: tuple[Expr, ...]  # From the largest stride to the smallest.
    strides: tuple[Index, ...]
    offset: Index
    dense: bool  # It leaves no gaps.

    def point_at(self, address: Index) -> dict[Expr, Index]:
        """The loops' values at an address that the layout covers."""
        point = {}
        rest = address - self.offset
        for position, (loop, step) in enumerate(zip(self.loops, self.strides)):
            if self.dense:
                point[loop] = rest // step % loop.extent if position else rest // step
            else:
                point[loop], rest = rest // step, rest % step
        return point


def layout_of(index: Index, loops: Sequence[Expr]) -> Layout | None:
    """None unless the index provably takes a different value at each point of the loops."""
    if not variables(index) <= set(loops):
        return None
    found = [(loop, step) for loop in loops if (step := stride(index, loop)) is not None]
    if len(found) < len(loops):
        return None
    found.sort(key=cmp_to_key(lambda a, b: 1 if proves_le(a[1], b[1]) else -1))
    span: Index = 1
    for loop, step in reversed(found):
        if not proves_le(span, step) and not _follows(step, span):
            return None
        span = span + step * (loop.extent - 1) if step != span else step * loop.extent
    ordered, strides = [loop for loop, _ in found], [step for _, step in found]
    dense = is_dense([loop.extent for loop in ordered], strides)
    return Layout(tuple(ordered), tuple(strides), index - dot(ordered, strides), dense)


def is_dense(sizes: Sequence[Index], strides: Sequence[Index]) -> bool:
    """Whether the elements fill a range of addresses, each once."""
    left = [(size, step) for size, step in zip(sizes, strides) if size != 1]
    expected: Index = 1
    while left:
        following = next((dim for dim in left if _follows(dim[1], expected)), None)
        if following is None:
            return False
        left.remove(following)
        expected = following[1] * following[0]
    return True


def _follows(step: Index, span: Index) -> bool:
    """torch writes the stride after a size that may be zero as `max(1, size)`."""
    return step == span or step == maximum(span, 1)
