import pytest
import torch
import torch.nn.functional as F

from tests.lowering.samples import floats, leaf
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_sliding_windows_with_gradients(layout):
    def pooled(x):
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, (2, 3), (3, 2), 1, (2, 1), ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 6, 1, 2),
        )

    assert_matches_eager(
        pooled, floats(2, 3, 8, 9).contiguous(memory_format=layout).requires_grad_()
    )


def test_ties_nan_and_windows_no_larger_than_the_padding():
    def pooled(x):
        return [F.max_pool2d(x, k, 1, 1, d, return_indices=True) for k, d in [(2, 3), (6, 1)]]

    x = floats(3, 6, 6).round()
    x[1], x[2, 1:3, 2] = -torch.inf, torch.nan
    assert_matches_eager(pooled, x)


def test_adaptive_fractional_and_3d_with_gradients():
    def pooled(plane, volume, samples):
        values, indices = F.max_pool2d(plane, 2, return_indices=True)
        return (
            F.max_unpool2d(values, indices, 2),
            F.adaptive_max_pool2d(plane, (3, 9), return_indices=True),
            F.fractional_max_pool2d(plane, 2, (4, 3), _random_samples=samples[..., :2].clone()),
            F.max_pool3d(volume, 2, 1, (1, 0, 0), return_indices=True),
            F.fractional_max_pool3d(volume, 2, (1, 2, 3), _random_samples=samples),
        )

    assert_matches_eager(pooled, leaf(2, 7, 6), leaf(1, 2, 4, 5, 6), floats(1, 2, 3).sigmoid())


def test_empty_batches_and_dynamic_sizes():
    def pooled(x):
        return F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x[:0], 2)

    calls = [(floats(2, 3, 7, 9),), (floats(4, 5, 13, 21),)]
    assert assert_all_match_eager(pooled, calls, dynamic=True).graphs == 1
