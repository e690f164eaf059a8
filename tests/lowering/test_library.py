import torch

from tests.support import assert_matches_eager


def test_matmuls_are_library_calls():
    def products(bias, a, b):
        return torch.addmm(bias, a.t(), b, beta=0), a[:0].t() @ b[:0]

    stats = assert_matches_eager(products, torch.full((5,), torch.nan), *torch.randn(2, 3, 5))
    assert stats.library_ops == {"aten.addmm.default": 1, "aten.mm.default": 1}
    assert stats.kernels == 0
