"""From a shard's shape and strides to the global tensor's, and back."""

from collections.abc import Sequence

from torch.distributed.tensor import Placement

from .splits import as_size, splits_of

Layout = tuple[tuple[int, ...], tuple[int, ...]]


def global_shape_and_stride(
    local_shape: int | Sequence[int],
    local_stride: Sequence[int],
    mesh_shape: int | Sequence[int],
    placements: Sequence[Placement],
) -> Layout:
    """Compute the layout of the tensor of which every rank holds a shard like this one."""
    shape, stride = _checked(local_shape, local_stride)
    # Of two dims with one stride, one has size 1, and that one is inside the other.
    inside_out = sorted(range(len(shape)), key=lambda d: (stride[d], shape[d] > 1, -d))
    for split in splits_of(len(shape), mesh_shape, placements):
        shape[split.dim] *= split.ranks
        if stride[split.dim]:
            for outer in inside_out[inside_out.index(split.dim) + 1 :]:
                stride[outer] *= split.ranks
    return tuple(shape), tuple(stride)


def local_shape_and_stride(
    global_shape: int | Sequence[int],
    global_stride: Sequence[int],
    mesh_shape: int | Sequence[int],
    placements: Sequence[Placement],
) -> Layout:
    """Compute the layout of every rank's shard. The shards must be even."""
    shape, stride = _checked(global_shape, global_stride)
    for split in splits_of(len(shape), mesh_shape, placements):
        length = shape[split.dim]
        shape[split.dim] = split.piece(length, rank=0).length
        if shape[split.dim] * split.ranks != length:
            raise ValueError(
                f"{placements[split.mesh_dim]!r} does not split {length} positions evenly over the "
                f"{split.ranks} ranks of mesh dim {split.mesh_dim}. "
                "For uneven shards, use local_shape_and_offset and local_stride."
            )
        if span := stride[split.dim] * split.ranks:
            stride = [step // split.ranks if step >= span else step for step in stride]
    return tuple(shape), tuple(stride)


def local_stride(global_stride: Sequence[int], local_shape: int | Sequence[int]) -> tuple[int, ...]:
    """Compute the strides of a dense shard, even or not, in the global tensor's order of dims."""
    shape, outer_stride = _checked(local_shape, global_stride)
    stride = [0] * len(shape)
    step = 1
    for dim in sorted(range(len(shape)), key=lambda d: (outer_stride[d], -d)):
        stride[dim] = step
        step *= max(shape[dim], 1)
    return tuple(stride)


def _checked(shape: int | Sequence[int], stride: Sequence[int]) -> tuple[list[int], list[int]]:
    sizes, steps = list(as_size(shape)), list(as_size(stride))
    if len(sizes) != len(steps):
        raise ValueError(f"The shape {tuple(sizes)} needs one stride per dim, not {tuple(steps)}.")
    return sizes, steps
