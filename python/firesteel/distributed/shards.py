"""Which positions of a global tensor one rank holds."""

import operator
from collections.abc import Sequence

from torch.distributed.tensor import Placement

from .splits import Share, as_size, splits_of

MAX_RUNS = 100_000


def local_shape_and_offset(
    global_shape: int | Sequence[int],
    mesh_shape: int | Sequence[int],
    coordinate: Sequence[int] | None,
    placements: Sequence[Placement],
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Compute the unpadded shape of the rank at `coordinate`, and its first index in each dim.

    An empty piece has the global size as its offset. A rank outside the mesh, whose coordinate is
    None, gets `(0,)` and `()`.
    """
    shape = as_size(global_shape)
    dims = _pieces_by_dim(shape, mesh_shape, coordinate, placements)
    if dims is None:
        return (0,), ()
    offsets = []
    for size, (length, pieces) in zip(shape, dims):
        offset = 0 if length else size
        for piece in reversed(pieces if length else []):
            offset, _ = next(piece.runs(offset, 1))
        offsets.append(offset)
    return tuple(length for length, _ in dims), tuple(offsets)


def local_runs(
    global_shape: int | Sequence[int],
    mesh_shape: int | Sequence[int],
    coordinate: Sequence[int] | None,
    placements: Sequence[Placement],
) -> tuple[tuple[range, ...], ...]:
    """List for each dim the global indices that the rank holds, as ranges that do not touch.

    Only a strided shard gives a dim more than one. A rank outside the mesh gets `()`.
    """
    dims = _pieces_by_dim(as_size(global_shape), mesh_shape, coordinate, placements)
    return tuple(_runs(length, pieces) for length, pieces in dims or ())


def _runs(length: int, pieces: list[Share]) -> tuple[range, ...]:
    runs = [(0, length)] if length else []
    for piece in reversed(pieces):
        before: list[tuple[int, int]] = []
        for start, count in (part for run in runs for part in piece.runs(*run)):
            if before and sum(before[-1]) == start:
                before[-1] = before[-1][0], before[-1][1] + count
            elif len(before) < MAX_RUNS:
                before.append((start, count))
            else:
                raise ValueError(f"The rank holds more than {MAX_RUNS:,} separate runs of one dim.")
        runs = before
    return tuple(range(start, start + count) for start, count in runs)


def _pieces_by_dim(
    shape: Sequence[int],
    mesh_shape: int | Sequence[int],
    coordinate: Sequence[int] | None,
    placements: Sequence[Placement],
) -> list[tuple[int, list[Share]]] | None:
    """Find for each dim its local length and the pieces that led there."""
    mesh = as_size(mesh_shape)
    splits = splits_of(len(shape), mesh, placements)
    if coordinate is None:
        return None
    ranks = tuple(map(operator.index, coordinate))
    if len(ranks) != len(mesh) or not all(0 <= rank < size for rank, size in zip(ranks, mesh)):
        raise ValueError(
            f"The coordinate {ranks} is not on the mesh {tuple(mesh)}. "
            "A rank outside the mesh passes None."
        )
    lengths = list(shape)
    pieces: list[list[Share]] = [[] for _ in shape]
    for split in splits:
        piece = split.piece(lengths[split.dim], ranks[split.mesh_dim])
        lengths[split.dim] = piece.length
        pieces[split.dim].append(piece)
    return list(zip(lengths, pieces))
