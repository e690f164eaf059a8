"""Tensors that share memory but no storage, as two from one NumPy array do.

A trace takes them to be apart, so an update of one would not show in the other.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._compat.tensors.examples import plain_storage
from ..runtime.tensors import span_of


class _Bytes(NamedTuple):
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def hidden_overlaps(tensors: Sequence[torch.Tensor], updated: int) -> Iterator[tuple[int, int]]:
    """The positions of each such pair with a tensor among the first `updated`."""
    # Memory that torch has lent or borrowed cannot be resized.
    if all(x.untyped_storage().resizable() for x in tensors[:updated]):
        return
    spans = sorted((x.data_ptr(), at) for at, x in enumerate(tensors) if x.numel())
    reaching: list[tuple[int, int]] = []
    for start, at in spans:
        x = tensors[at]
        reaching = [(end, before) for end, before in reaching if end > start]
        for _, before in reaching:
            y = tensors[before]
            is_hidden = min(at, before) < updated and plain_storage(x) != plain_storage(y)
            if is_hidden and _meet(_bytes(y, 0), _bytes(x, start - y.data_ptr())):
                yield before, at
        reaching.append((start + span_of(x) * x.element_size(), at))


def _bytes(x: torch.Tensor, start: int) -> _Bytes:
    width = x.element_size()
    return _Bytes(start, (*x.shape, width), (*(stride * width for stride in x.stride()), 1))


@functools.lru_cache(maxsize=256)
def _meet(*layouts: _Bytes) -> bool:
    """Columns of one array interleave without meeting, so their extents do not tell."""
    size = max(x.start + sum((n - 1) * s for n, s in zip(x.shape, x.strides)) for x in layouts)
    marks = torch.zeros(size + 1, dtype=torch.bool, device="cpu")
    first, second = (marks.as_strided(x.shape, x.strides, x.start) for x in layouts)
    first.fill_(True)
    return bool(second.any())
