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
        """Returns the loops' values at an address that the layout covers."""
        # Often the address is this very layout over other vars, which needs no division.
        by_shape = {(stride(address, v), v.extent): v for v in variables(address)}
        twins = [by_shape.get((step, v.extent), 0) for v, step in zip(self.loops, self.strides)]
        if dot(twins, self.strides, self.offset) == address:
            return dict(zip(self.loops, twins))
        point: dict[Expr, Index] = {}
        rest = address - self.offset
        for position, (loop, step) in enumerate(zip(self.loops, self.strides)):
            if self.dense:
                point[loop] = rest // step % loop.extent if position else rest // step
            else:
                point[loop], rest = rest // step, rest % step
        return point


def layout_of(index: Index, loops: Sequence[Expr]) -> Layout | None:
    """Finds an index's layout. None unless it provably takes another value at each point."""
    if not variables(index) <= set(loops):
        return None
    found = [(loop, step) for loop in loops if (step := stride(index, loop)) is not None]
    if len(found) < len(loops):
        return None
    ordered: list[Expr] = []
    strides: list[Index] = []
    span: Index = 1
    dense = True
    while found:
        following = next((dim for dim in found if _follows(dim[1], span)), None)
        dense = dense and following is not None
        following = following or min(found, key=cmp_to_key(_by_stride))
        loop, step = following
        if not dense and not proves_le(span, step):
            return None
        found.remove(following)
        ordered.insert(0, loop)
        strides.insert(0, step)
        span = step * loop.extent if dense else span + step * (loop.extent - 1)
    return Layout(tuple(ordered), tuple(strides), index - dot(ordered, strides), dense)


def _by_stride(a: tuple[Expr, Index], b: tuple[Expr, Index]) -> int:
    return -1 if proves_le(a[1], b[1]) else 1


def row_major(sizes: Sequence[Index]) -> tuple[Index, ...]:
    """Returns the strides that leave no gaps, with the last dim innermost."""
    strides: list[Index] = [1] * len(sizes)
    for dim in range(len(sizes) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * sizes[dim]
    return tuple(strides)


def contiguous_strides(sizes: Sequence[Index]) -> tuple[Index, ...]:
    """Returns the strides of a new tensor in torch, which takes an empty dim for one of size 1."""
    return row_major([maximum(size, 1) for size in sizes])


def place_among(loops: Sequence[Expr]) -> Index:
    """Says how many of the loops' points come before this one."""
    return dot(loops, row_major([loop.extent for loop in loops]))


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
    """Whether a stride comes right after a span.

    torch writes `max(1, size)` for what may be zero.
    """
    return step == span or step == maximum(span, 1)
