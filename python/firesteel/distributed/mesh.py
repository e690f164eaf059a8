"""The queries that need a live device mesh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .._compat.distributed.placements import DTensorSpec
from .splits import as_size, splits_of


def gather_global_shape(
    local_shape: int | Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
) -> torch.Size:
    """Add up the shapes of shards that may be uneven. Every rank of the 1-D mesh must call it."""
    if mesh.ndim != 1 or len(placements) != 1:
        raise ValueError(
            "gather_global_shape needs a 1-D mesh and one placement, "
            f"not the mesh {tuple(mesh.shape)} and {list(placements)}."
        )
    if isinstance(placements[0], (Replicate, Partial)):
        return as_size(local_shape)
    if mesh.get_coordinate() is None:
        raise ValueError("gather_global_shape was called on a rank outside the mesh.")
    # Every check comes after the exchange and looks at every rank, so that all raise or none does.
    gathered: list[Any] = [None] * mesh.size()
    torch.distributed.all_gather_object(gathered, (local_shape, placements[0]), mesh.get_group())
    shapes = [tuple(as_size(shape)) for shape, _ in gathered]
    dims = [
        splits_of(len(shape), mesh.shape, [p])[0].dim for shape, (_, p) in zip(shapes, gathered)
    ]
    dim = dims[0]
    for rank, shape in enumerate(shapes):
        if dims[rank] != dim:
            raise ValueError(
                f"Rank 0 of the mesh shards dim {dim}, but rank {rank} dim {dims[rank]}."
            )
        if shape[:dim] + shape[dim + 1 :] != shapes[0][:dim] + shapes[0][dim + 1 :]:
            raise ValueError(
                f"Shards may differ only in dim {dim}, but rank 0 of the mesh holds {shapes[0]} "
                f"and rank {rank} holds {shape}."
            )
    total = list(shapes[0])
    total[dim] = sum(shape[dim] for shape in shapes)
    return torch.Size(total)


def find_mesh(op: object, args: Sequence[object]) -> DeviceMesh:
    """Find the mesh of the first argument that is a DTensor, or a list that starts with one."""
    for arg in args:
        first = arg[0] if isinstance(arg, (list, tuple)) and arg else arg
        if isinstance(first, (DTensor, DTensorSpec)):
            return first.device_mesh
    raise ValueError(f"Cannot find a device mesh for {op}: none of its arguments is a DTensor.")
