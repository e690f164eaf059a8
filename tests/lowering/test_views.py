import pytest
import torch

from tests.lowering.tracing import assert_matches_eager


def test_views_launch_nothing():
    def views(x):
        return x.t()[::2], x.unfold(1, 3, 2), x.diagonal(1), *x.split(3), x[None].expand(2, -1, -1)

    assert assert_matches_eager(views, torch.randn(5, 8)).kernels == 0


def test_as_strided_addresses_the_storage():
    assert_matches_eager(lambda x: (x + 1)[4:].as_strided((2,), (1,), 1) * 2, torch.arange(10))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, torch.int32), (torch.bfloat16, torch.int16)]
)
def test_a_bit_cast_that_only_kernels_see_fuses(dtype, bits):
    def next_up(x):
        return ((x * 2).view(bits) + 1).view(dtype) * 2

    stats = assert_matches_eager(next_up, torch.randn(3, 7, dtype=dtype), rtol=0, atol=0)
    assert stats.kernels == 1


def test_a_bit_cast_that_escapes_or_changes_width_is_a_view():
    def casts(x):
        y = x + 1
        return y, y.view(torch.int32), x.view(torch.uint8) + 1

    assert_matches_eager(casts, torch.randn(3, 4))
