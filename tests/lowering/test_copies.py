import torch

from tests.lowering.elements import floats
from tests.lowering.tracing import assert_matches_eager


def test_a_cast_rounds_inside_a_fused_kernel():
    def casts(x):
        return x.half().float() - x, x.bfloat16().double() - x, x.bool()

    assert_matches_eager(casts, floats(), rtol=0, atol=0)


def test_a_copy_broadcasts_converts_and_may_overlap():
    def write(x, row):
        x[1:].copy_(x[:-1].clone())
        x[0].copy_(row)
        return x.t().contiguous()

    assert_matches_eager(write, torch.randn(4, 3), torch.tensor([7]))
