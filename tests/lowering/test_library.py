import pytest
import torch
from torch.nn.functional import linear

from tests.lowering.tracing import assert_matches_eager


def test_matmuls_are_library_calls():
    def products(bias, a, b):
        return torch.addmm(bias, a.t(), b, beta=0), a[:0].t() @ b[:0]

    stats = assert_matches_eager(products, torch.full((5,), torch.nan), *torch.randn(2, 3, 5))
    assert stats.library_ops == {"aten.addmm.default": 1, "aten.mm.default": 1}
    assert stats.kernels == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_with_one_row_fuses_with_what_follows(dtype):
    def gated(x, gate, up, bias):
        return torch.relu(linear(x, gate, bias)) * linear(x, up)

    sizes = (1, 70), (33, 70), (33, 70), (33,)
    stats = assert_matches_eager(gated, *[torch.randint(-2, 3, size).to(dtype) for size in sizes])
    assert (stats.kernels, stats.library_ops) == (1, {})


def test_products_with_one_row_or_column():
    def products(a, b, c):
        return (
            a[0, :1] @ b[0],
            torch.addmm(c[:, :1], a[0], b[0, :, 2:3]),
            torch.baddbmm(c[0], a[:, :1], b),
            torch.addmm(c[0, 0], a[0, :1, :0], b[0, :0]),
            a[0, :1, :1] @ b[0, :1, :1],
        )

    args = torch.randn(2, 5, 19), torch.randn(2, 19, 21), torch.randn(5, 21)
    for dynamic in (False, True):
        assert not assert_matches_eager(products, *args, dynamic=dynamic).library_ops
