import torch

from tests.lowering.samples import floats, integers, leaf, transposed
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager


def test_values_and_gradients():
    def rearranged(x):
        return x.flip(0, -1), x.roll((7, -1), (1, 0)), x.roll(4), x.repeat(2, 1, 3), x.tril(-1)

    assert_matches_eager(rearranged, transposed(3, 5).requires_grad_())


def test_empty_scalar_and_unit_inputs():
    def rearranged(empty, number, row):
        return (
            (empty.flip(0), empty.roll(1, 0), empty.repeat(2, 2), empty.triu()),
            (number.flip(0), number.roll(3), number.repeat(2), row.repeat(0, 1)),
            (row.flip(0), row.roll(1, 0), row.triu(2), row.tril(2**63 - 1), (row > 0).triu(1)),
        )

    assert_matches_eager(rearranged, floats(0, 3), floats(), integers(-3, 3, 1, 4))


def test_a_triangle_drops_nan():
    assert_matches_eager(lambda x: x.triu(1), torch.full((2, 3, 3), torch.nan))


def test_dynamic_sizes():
    def rearranged(x):
        return x.flip(1), x.roll(x.shape[0], 1), x.repeat(x.shape[1], 2), x.tril(x.shape[0] - 4)

    calls = [(floats(3, 5),), (floats(6, 11),)]
    assert assert_all_match_eager(rearranged, calls, dynamic=True).graphs == 1


def test_copies_of_views_share_no_memory():
    def copies(x):
        return (
            (torch.alias_copy(x), torch.view_copy(x, (12,)), torch.t_copy(x)),
            (torch.slice_copy(x, 1, 1, None, 2), torch.select_copy(x, 0, -1)),
            (torch.narrow_copy(x, 1, -3, 2), torch.expand_copy(x, (2, 3, 4))),
            (torch.diagonal_copy(x, 1), torch.unfold_copy(x, 1, 2, 1), torch.unbind_copy(x)),
            (torch.split_copy(x, 3, 1), torch.as_strided_copy(x + 1, (2, 2), (1, 3), 2)),
        )

    assert_matches_eager(copies, floats(3, 4))


def test_shuffles_and_patches():
    def patched(x):
        patches = torch.nn.functional.unfold(torch.pixel_shuffle(x, 2), 2, padding=1)
        return torch.nn.functional.fold(patches, (4, 6), 2, padding=1)

    assert_matches_eager(patched, leaf(1, 4, 2, 3))
