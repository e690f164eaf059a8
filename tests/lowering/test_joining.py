import pytest
import torch

from tests.lowering.samples import floats, integers, leaf, transposed
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager


def rotated(x, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1) * sin + x


def test_a_cat_between_pointwise_ops_fuses_with_them():
    assert assert_matches_eager(rotated, floats(3, 5, 12), floats(5, 12)).kernels == 1


def test_pieces_of_every_kind():
    def joined(x, whole, half, image, number):
        return (
            torch.cat([x, whole, torch.empty(0), x[:0], half]),
            torch.cat([half, whole, half], dim=-1) * 2,
            torch.cat([image, image[:, :1]], dim=1),
            torch.cat([x[:0], x[:0]], dim=1),
            torch.stack([number, -number]),
            torch.stack([whole > 0, whole > 100], dim=-1),
        )

    image = floats(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    whole = integers(-999, 999, 3, 4)
    assert_matches_eager(joined, transposed(3, 4), whole, floats(3, 4).bfloat16(), image, floats())


def test_equal_pieces_that_take_turns_are_written_in_one_pass():
    def joined(x, y):
        return torch.cat([x.softmax(-1), y.relu(), x], dim=1)

    assert assert_matches_eager(joined, floats(3, 20), floats(3, 20, seed=1)).kernels == 1


def test_hundreds_of_pieces_share_a_kernel():
    stats = assert_matches_eager(
        lambda x, y: torch.cat([x, y] * 100, dim=1), floats(2, 3), floats(2, 3, seed=1)
    )
    assert stats.kernels == 1


@pytest.mark.parametrize("dim", [0, 1])
def test_many_pieces_of_dynamic_sizes_share_kernels(dim):
    def pieces(first):
        return [
            floats(n, 3, seed=n).transpose(0, dim).contiguous() for n in range(first, first + 12)
        ]

    calls = [pieces(4), pieces(9)]
    stats = assert_all_match_eager(lambda *xs: torch.cat(xs, dim), calls, dynamic=True)
    assert stats.graphs == 1
    assert stats.kernels <= 2


def test_one_compile_serves_all_lengths_with_gradients():
    def joined(past, new):
        return torch.cat([past, new], dim=1), torch.cat([new, past], dim=1).sin()

    calls = [(leaf(2, past), leaf(2, new, seed=1)) for past, new in [(5, 3), (4, 19)]]
    assert assert_all_match_eager(joined, calls, dynamic=True).graphs == 1
