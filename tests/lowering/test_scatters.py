import pytest
import torch

from tests.lowering.samples import floats, integers, leaf, transposed
from tests.lowering.tracing import (
    Lowered,
    assert_all_match_eager,
    assert_matches_eager,
    assert_raises_like_eager,
)


def test_duplicates_accumulate_with_gradients():
    def scattered(x, index, source):
        return (
            x.scatter_add(0, index, source),
            x.index_add(0, index[:, 0], source, alpha=-2),
            x.index_put((index[:, 0] - 3,), source[0], accumulate=True),
            x.put(index, source, accumulate=True),
        )

    x = transposed(3, 9).requires_grad_()
    assert_matches_eager(scattered, x, integers(0, 3, 7, 9), leaf(7, 9, seed=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_reductions(dtype):
    def reduced(x, index, source):
        return [
            x.scatter_reduce(1, index, source, how, include_self=own)
            for how, own in [("prod", False), ("amax", False), ("amin", True), ("mean", True)]
        ] + [x.index_reduce(1, index[0], source, "mean", include_self=False)]

    x, source = (4 * floats(2, 6)).to(dtype), (4 * floats(2, 7, seed=1)).to(dtype)
    assert_matches_eager(reduced, x, integers(0, 4, 2, 7), source)


def test_a_mean_without_self_leaves_the_other_elements():
    def averaged(x, index, source):
        return x.scatter_reduce(0, index, source, "mean", include_self=False)

    args = torch.tensor([10.0, 10]), torch.tensor([0, 0]), torch.tensor([1.0, 3])
    assert Lowered(averaged)(*args).tolist() == [2, 10]


def test_overwrites_and_odd_inputs():
    def written(x, index, number, zero, none):
        return (
            (x.scatter(1, index[None], 2.5), x.index_fill(1, index - 5, number)),
            (x.index_copy(1, index, x[:, :3]), x.index_put((x > 0,), number)),
            (number.scatter_add(0, zero, number), number.index_copy(0, zero, -number)),
            (x.index_put((none,), number), x.scatter_add(0, none.view(0, 1), x)),
            (x > 0).index_put((zero.expand(3), index), number > 0, accumulate=True),
            x.bfloat16().index_add(1, index, x[:, :3].bfloat16()),
        )

    index = torch.tensor([4, 0, 2])
    assert_matches_eager(written, floats(2, 5), index, floats(), torch.tensor(0), index[:0])


def test_a_cache_is_updated_in_place():
    def update(keys, values, positions, new):
        keys.index_copy_(2, positions, new)
        values[:, :, positions] = new

    caches = floats(2, 3, 16, 8), floats(2, 3, 16, 8, seed=1)
    stats = assert_matches_eager(update, *caches, torch.tensor([9, 4]), floats(2, 3, 2, 8))
    assert stats.kernels <= 2


def test_dynamic_sizes():
    def scattered(x, index, source):
        return x.index_put((index,), source, accumulate=True)

    calls = [(floats(n, d), integers(0, n, k), floats(k, d)) for n, d, k in [(4, 5, 6), (9, 17, 2)]]
    assert assert_all_match_eager(scattered, calls, dynamic=True).graphs == 1
    short = floats(4, 5), integers(0, 4, 7), floats(6, 5)
    assert_raises_like_eager(scattered, calls[0], short, dynamic=True)


@pytest.mark.parametrize(
    ("scattered", "bad"),
    [
        (lambda x, i: x.index_put((i,), x[:2]), -5),
        (lambda x, i: x.index_copy(0, i, x[:2]), -1),
        (lambda x, i: x.index_add(0, i, x[:2]), 4),
        (lambda x, i: x.index_add(0, i, x[:2], alpha=2), 4),
        (lambda x, i: x.scatter(0, i[None], 1.0), -1),
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(scattered, bad):
    x = floats(4, 3)
    assert_raises_like_eager(scattered, (x, torch.tensor([0, 3])), (x, torch.tensor([0, bad])))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, i, new: x.index_put_((i,), new),
        lambda x, i, new: x.scatter_add_(0, i, new),
        lambda x, i, new: x.add_(new[i]),
        lambda x, i, new: x.floor_divide_(i - 9),
    ],
)
def test_a_call_that_raises_leaves_nothing_made_up_in_an_input(update):
    x = torch.tensor([5, 6])
    with pytest.raises((IndexError, RuntimeError), match=r"index out of|ZeroDivisionError"):
        Lowered(update)(x, torch.tensor([9, 9]), torch.tensor([1, 2]))
    assert x.tolist() == [5, 6]
