import torch
import torch.nn.functional as F

from tests.lowering.samples import floats, integers, leaf
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager


def test_divisors_with_gradients():
    def pooled(x, volume):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), (3, 1), 1, count_include_pad=False),
            F.avg_pool2d(x, 6, 1, 2, divisor_override=5),
            F.avg_pool3d(volume, 2, (1, 2, 2), ceil_mode=True),
        )

    x = floats(2, 3, 8, 9).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_matches_eager(pooled, x, leaf(1, 3, 4, 5))


def test_integers_round_toward_zero():
    assert_matches_eager(lambda x: F.avg_pool2d(x, 3, 2, 1), integers(-9, 9, 2, 5, 6))


def test_adaptive_windows_overlap():
    def pooled(x):
        sizes = [(3, 4), (2, 13), (1, 2)]
        return [F.adaptive_avg_pool2d(x, size) for size in sizes], F.adaptive_avg_pool3d(x[None], 2)

    assert_matches_eager(pooled, leaf(3, 8, 9))


def test_empty_batches_and_dynamic_sizes():
    def pooled(x):
        return (
            F.avg_pool2d(x, 2, ceil_mode=True),
            F.adaptive_avg_pool2d(x, 3),
            F.avg_pool2d(x[:0], 2),
        )

    calls = [(floats(2, 3, 7, 11),), (floats(4, 5, 13, 23),)]
    assert assert_all_match_eager(pooled, calls, dynamic=True).graphs == 1
