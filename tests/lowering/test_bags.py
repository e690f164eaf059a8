import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gradients_of_bags_that_are_empty_weighted_or_padded(dtype):
    def bags(table, indices, offsets, weights):
        return (
            F.embedding_bag(indices, table, offsets, mode="sum"),
            F.embedding_bag(indices, table, offsets, mode="mean", padding_idx=2),
            F.embedding_bag(
                indices, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=-1
            ),
            F.embedding_bag(indices, table, offsets, mode="mean", include_last_offset=True),
            F.embedding_bag(indices.view(3, 4), table),
            F.embedding_bag(indices, table, offsets, mode="max", padding_idx=2),
            F.embedding_bag(indices, table, offsets, mode="max", include_last_offset=True),
        )

    indices = torch.tensor([0, 2, 2, 4, 1, 1, 2, 4, 3, 0, 0, 4], dtype=dtype)
    offsets = torch.tensor([0, 0, 1, 3, 3, 8, 12], dtype=dtype)
    table = torch.randn(5, 19, requires_grad=True)
    assert_matches_eager(bags, table, indices, offsets, torch.randn(12))
