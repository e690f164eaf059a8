import torch

from tests import support
from tests.lowering.samples import floats, leaf, transposed
from tests.lowering.tracing import (
    assert_matches_eager,
    assert_raises_like_eager,
)


def test_replaced_parts():
    def replaced(x, part, number):
        return (
            x.slice_scatter(part, 1, -7, 99, 3),
            x.slice_scatter(part, 1, 2, 7, 2) * 2,
            x.slice_scatter(part[:, :0], 1, 5, 2),
            x.select_scatter(part[:, 0], 1, -2),
            x[0].clone().select_scatter(number, 0, 3),
            x.diagonal_scatter(part[0], 2),
            x.diagonal_scatter(part[0, :0], -9),
            torch.diag_embed(part, -1, 0, 2),
            (x + 1).as_strided_scatter(part, (3, 3), (1, 6), 2),
        )

    assert_matches_eager(replaced, transposed(3, 8), floats(3, 3, seed=1), floats())


def test_gradients_of_views():
    def viewed(x, number):
        views = x[:, 1:-1:2], x[-1], x[2:2], x.diagonal(1), x.unfold(1, 3, 2), x.unfold(1, 2, 3)
        return [view * 2 for view in (*views, number.unfold(0, 1, 1))]

    assert_matches_eager(viewed, leaf(3, 8), leaf())


def test_a_slice_of_an_input_is_written_in_place():
    def update(cache, new):
        cache[:, 5:7] = new

    assert assert_matches_eager(update, floats(2, 32, 4), floats(2, 2, 4, seed=1)).kernels == 1


def test_dynamic_positions():
    def update(cache, new, start):
        cache[:, start : start + new.shape[1]] = new
        cache[:, -2] = 7

    calls = [(floats(2, 9), floats(2, 3), 4), (floats(2, 20), floats(2, 5), 11)]
    assert support.assert_all_match_eager(update, calls, dynamic=True).graphs == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_positions_that_depend_on_data():
    def update(x, position):
        at = position.item()
        torch._check(at >= -x.shape[0])
        torch._check(at < x.shape[0])
        return x.select_scatter(x[0] + 1, 0, at)

    calls = [(floats(5, 3), torch.tensor(at)) for at in (2, -5, 4, -1)]
    assert support.assert_all_match_eager(update, calls).graphs == 1


def test_a_part_of_another_size_is_refused_at_run_time():
    def replaced(x, part):
        return x.slice_scatter(part, 0, 2)

    assert_raises_like_eager(replaced, (floats(9), floats(7)), (floats(5), floats(7)), dynamic=True)


def test_the_storage_around_a_part_is_kept_for_as_strided():
    def peeked(x):
        row = (x + 1)[1]
        return row.slice_scatter(x[0, :1], 0, 0, 1).as_strided((3,), (2,), 1) * 1

    assert_matches_eager(peeked, floats(3, 4), fallbacks={"aten.slice_scatter.default"})
