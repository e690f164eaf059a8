"""Checking sizes and placements, and the arithmetic of one split."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from .._compat.distributed.placements import StridedShard


def as_size(*size: object) -> torch.Size:
    """Make a `torch.Size` from an int, several ints, a sequence, or a tuple of one sequence."""
    sizes: Sequence[Any] = size
    for _ in range(2):
        if len(sizes) == 1 and isinstance(sizes[0], Sequence):
            sizes = sizes[0]
    try:
        result = torch.Size([operator.index(length) for length in sizes])
    except TypeError:
        raise TypeError(f"A size is made of integers, and {sizes!r} is not.") from None
    if any(length < 0 for length in result):
        raise ValueError(f"A size cannot be negative: {tuple(result)}.")
    return result


@dataclass(frozen=True, slots=True)
class Split:
    """Cut a tensor dim into `groups`, and each group into one piece per rank of a mesh dim."""

    mesh_dim: int
    dim: int
    ranks: int
    groups: int

    def piece(self, length: int, rank: int) -> "Share":
        group = max(1, -(-length // self.groups))
        whole_groups, rest = divmod(length, group)
        return Share(group, whole_groups, self._chunk(group, rank), self._chunk(rest, rank))

    def _chunk(self, length: int, rank: int) -> tuple[int, int]:
        chunk = -(-length // self.ranks)
        start = min(rank * chunk, length)
        return start, min(chunk, length - start)


@dataclass(frozen=True, slots=True)
class Share:
    """What one rank keeps: the same (start, length) of each whole group, and part of the rest."""

    group: int
    whole_groups: int
    of_group: tuple[int, int]
    of_rest: tuple[int, int]

    @property
    def length(self) -> int:
        return self.whole_groups * self.of_group[1] + self.of_rest[1]

    def runs(self, start: int, length: int) -> Iterator[tuple[int, int]]:
        """Find where a run of its positions lay before the split, as (start, length) pairs."""
        first, kept = self.of_group
        if kept == self.group:  # nothing of a whole group is dropped, so they form one run
            kept *= self.whole_groups
        in_groups = self.whole_groups * self.of_group[1]
        stop = start + length
        while start < min(stop, in_groups):
            group, within = divmod(start, kept)
            count = min(kept - within, stop - start)
            yield group * self.group + first + within, count
            start += count
        if start < stop:
            yield self.whole_groups * self.group + self.of_rest[0] + start - in_groups, stop - start


def splits_of(
    ndim: int, mesh_shape: int | Sequence[int], placements: Sequence[Placement]
) -> list[Split]:
    """Check the placements, and list those that shard in the order in which they apply."""
    mesh = as_size(mesh_shape)
    if 0 in mesh:
        raise ValueError(f"The mesh {tuple(mesh)} has no ranks.")
    if isinstance(placements, Placement):
        raise TypeError(f"Placements come as a list, one per mesh dim: [{placements!r}].")
    if len(placements) != len(mesh):
        raise ValueError(
            f"The mesh {tuple(mesh)} needs one placement per dim, but got {list(placements)}."
        )
    splits = []
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, (Replicate, Partial)):
            continue
        where = f"{placement!r} on mesh dim {mesh_dim}"
        if not isinstance(placement, (Shard, StridedShard)):
            raise TypeError(f"{where} is not a Shard, a strided shard, Replicate or Partial.")
        if not -ndim <= placement.dim < ndim:
            raise ValueError(f"{where} is out of range for a tensor with {ndim} dims.")
        groups = int(placement.split_factor) if isinstance(placement, StridedShard) else 1
        if groups < 1:
            raise ValueError(f"{where} needs a split factor of at least 1.")
        splits.append(Split(mesh_dim, placement.dim % ndim, mesh[mesh_dim], groups))
    return splits
