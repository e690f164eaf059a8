import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, _utils
from torch.distributed.tensor.placement_types import _StridedShard

from firesteel import distributed as fd

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def strided(dim, factor):
    return _StridedShard(dim, split_factor=factor)


@st.composite
def layouts(draw, sizes):
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    mesh = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    dims = st.integers(0, len(shape) - 1)
    kinds = [dims.map(Shard), st.builds(strided, dims, st.integers(1, 5))]
    kinds.append(st.sampled_from([Replicate(), Partial()]))
    return tuple(shape), tuple(mesh), [draw(st.one_of(kinds)) for _ in mesh]


def chunks(indices, count):
    length = math.ceil(len(indices) / count)
    return [indices[i * length : (i + 1) * length] for i in range(count)]


def brute_force(shape, mesh, coordinate, placements):
    held = [list(range(size)) for size in shape]
    for ranks, rank, placement in zip(mesh, coordinate, placements):
        if isinstance(placement, (Shard, _StridedShard)):
            groups = chunks(held[placement.dim], getattr(placement, "split_factor", 1))
            held[placement.dim] = [i for group in groups for i in chunks(group, ranks)[rank]]
    return held


def coordinates(mesh):
    return itertools.product(*map(range, mesh))


@quick
@given(layouts(st.integers(0, 60)))
def test_every_rank_matches_brute_force(layout):
    shape, mesh, placements = layout
    for coordinate in coordinates(mesh):
        held = brute_force(shape, mesh, coordinate, placements)
        lengths, offsets = fd.local_shape_and_offset(shape, mesh, coordinate, placements)
        assert lengths == tuple(map(len, held))
        assert offsets == tuple(indices[0] if indices else n for indices, n in zip(held, shape))
        runs = fd.local_runs(shape, mesh, coordinate, placements)
        assert [list(itertools.chain(*dim)) for dim in runs] == held
        for dim in runs:
            assert all(dim) and all(a.stop < b.start for a, b in itertools.pairwise(dim))


@quick
@given(layouts(st.integers(1, 14)), st.data())
def test_a_rank_matches_torch_and_a_real_split(layout, data):
    shape, mesh, placements = layout
    coordinate = [data.draw(st.integers(0, size - 1)) for size in mesh]
    expected = _utils._compute_local_shape_and_global_offset(shape, mesh, coordinate, placements)
    assert fd.local_shape_and_offset(shape, mesh, coordinate, placements) == expected

    ours = theirs = torch.arange(math.prod(shape)).view(shape)
    for ranks, rank, placement in zip(mesh, coordinate, placements):
        if isinstance(placement, (Shard, _StridedShard)):
            theirs = placement._split_tensor(theirs, ranks, with_padding=False)[0][rank]
    for dim, runs in enumerate(fd.local_runs(shape, mesh, coordinate, placements)):
        ours = ours.index_select(dim, torch.tensor([*itertools.chain(*runs)], dtype=torch.long))
    assert ours.flatten().tolist() == theirs.flatten().tolist()


@pytest.mark.parametrize(
    ("size", "mesh", "placements", "expected"),
    [
        (5, (4,), [Shard(0)], [(2, 0), (2, 2), (1, 4), (0, 5)]),
        (10, (2, 2), [Shard(0), Shard(-1)], [(3, 0), (2, 3), (3, 5), (2, 8)]),
        (8, (2, 2), [strided(0, 2), Shard(0)], [(2, 0), (2, 4), (2, 2), (2, 6)]),
        (9, (2,), [strided(0, 2)], [(5, 0), (4, 3)]),
    ],
)
def test_known_layouts(size, mesh, placements, expected):
    pieces = [fd.local_shape_and_offset(size, mesh, at, placements) for at in coordinates(mesh)]
    assert pieces == [((length,), (offset,)) for length, offset in expected]


def test_sizes_far_beyond_memory():
    placements = [strided(0, 2**40), Shard(0)]
    assert fd.local_shape_and_offset(2**60, (64, 64), (1, 1), placements) == (
        (2**48,),
        (2**54 + 2**14,),
    )
    assert fd.local_runs(2**60, (1, 2), (0, 1), placements) == ((range(2**59, 2**60),),)
    with pytest.raises(ValueError, match="100,000 separate runs"):
        fd.local_runs(2**60, (64, 64), (1, 1), placements)


def test_a_rank_outside_the_mesh():
    assert fd.local_shape_and_offset((4, 4), (2,), None, [Shard(0)]) == ((0,), ())
    assert fd.local_runs((4, 4), (2,), None, [Shard(0)]) == ()


class Unknown(Placement):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((4,), (2,), (0,), [Shard(1)]), r"Shard\(dim=1\) on mesh dim 0 is out of range"),
        (((4,), (2,), (0,), [Shard(-2)]), "out of range"),
        (((), (2,), (0,), [Shard(0)]), "with 0 dims"),
        (((4,), (2, 2), (0, 0), [Shard(0)]), "one placement per dim"),
        (((4,), (2,), (0,), Shard(0)), "come as a list"),
        (((4,), (2,), (0,), [Unknown()]), "is not a Shard"),
        (((4,), (2,), (0,), [strided(0, 0)]), "at least 1"),
        (((4,), (2,), (2,), [Shard(0)]), "not on the mesh"),
        (((4,), (2,), (-1,), [Shard(0)]), "not on the mesh"),
        (((4,), (2,), (0, 0), [Shard(0)]), "not on the mesh"),
        (((4,), (0,), (0,), [Shard(0)]), "has no ranks"),
        (((-4,), (2,), (0,), [Shard(0)]), "cannot be negative"),
        (((4.0,), (2,), (0,), [Shard(0)]), "made of integers"),
    ],
)
def test_bad_input_names_the_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fd.local_shape_and_offset(*arguments)


def dense(shape, order):
    return torch.empty_permuted(shape, order, device="meta")


@quick
@given(layouts(st.integers(1, 3)), st.data())
def test_even_shards_go_to_global_and_back(layout, data):
    shape, mesh, placements = layout
    placements = [Shard(p.dim) if isinstance(p, _StridedShard) else p for p in placements]
    order = data.draw(st.permutations(range(len(shape))))
    local = dense(shape, order)
    whole = fd.global_shape_and_stride(shape, local.stride(), mesh, placements)
    assert fd.local_shape_and_stride(*whole, mesh, placements) == (shape, local.stride())

    dense_strides = [dense(whole[0], p).stride() for p in itertools.permutations(order)]
    assert whole[1] in dense_strides
    # Only two neighbouring dims of size 1 leave the order open, and then contiguous wins.
    if shape.count(1) < 2 or order == sorted(order):
        assert whole[1] == dense(whole[0], order).stride()

    stand_in = SimpleNamespace(size=mesh.__getitem__)
    tensor = torch.empty_strided(*whole, device="meta")
    theirs = _utils.compute_local_tensor_info(tensor, stand_in, placements)
    assert tuple(map(tuple, theirs)) == (shape, local.stride())
    if 1 not in shape:
        theirs = _utils.compute_global_tensor_info(local, stand_in, placements)
        assert tuple(map(tuple, theirs)) == whole


@pytest.mark.parametrize(
    ("local", "mesh", "placements", "whole"),
    [
        (((3, 4), (4, 1)), 2, [Shard(0)], ((6, 4), (4, 1))),
        (((3, 4), (4, 1)), 2, [Shard(-1)], ((3, 8), (8, 1))),
        (((3, 4), (4, 1)), 2, [strided(1, 2)], ((3, 8), (8, 1))),
        (((4, 1), (1, 1)), (2, 2), [Shard(0), Shard(1)], ((8, 2), (2, 1))),
        (((3, 4), (0, 1)), 2, [Shard(0)], ((6, 4), (0, 1))),
    ],
)
def test_known_strides(local, mesh, placements, whole):
    assert fd.global_shape_and_stride(*local, mesh, placements) == whole
    assert fd.local_shape_and_stride(*whole, mesh, placements) == local


def test_going_back_needs_even_shards():
    for size, placement in (5, Shard(0)), (6, strided(0, 2)):
        with pytest.raises(ValueError, match=f"does not split {size} positions evenly"):
            fd.local_shape_and_stride(size, (1,), 2, [placement])
    with pytest.raises(ValueError, match="one stride per dim"):
        fd.local_shape_and_stride((4, 4), (1,), 2, [Shard(0)])


@quick
@given(st.lists(st.integers(0, 3), max_size=4), st.data())
def test_local_strides_are_dense_in_the_global_order(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    whole = dense([size + 2 for size in shape], order)
    assert fd.local_stride(whole.stride(), shape) == dense(shape, order).stride()


@pytest.mark.parametrize("size", [3, (), [], (2, 3), [2, 3], ([2, 3],), ((),), torch.Size([4, 0])])
def test_sizes_are_read_as_torch_reads_them(size):
    expected = _utils.normalize_to_torch_size(size)
    assert type(fd.as_size(size)) is torch.Size
    assert fd.as_size(size) == fd.as_size(*expected) == expected
