import torch

from tests.lowering.tracing import assert_matches_eager


def test_outer_and_cross_products():
    def products(x, a, b):
        ignored = torch.addr(x * torch.nan, a, b, beta=0)
        return ignored, x.addr(a, b, beta=2, alpha=3), torch.linalg.cross(x, b[None])

    assert_matches_eager(products, torch.randn(5, 3), torch.randn(5), torch.randn(3))
