import pytest
import torch
from torch import special

from tests.lowering.elements import ORDINARY, SPECIAL, pairs
from tests.lowering.tracing import Lowered, assert_matches_eager


def test_formulas_at_their_special_points():
    def formulas(a, b):
        unary = a.sinc(), a.deg2rad(), a.rad2deg(), special.entr(a), special.ndtr(a)
        return *unary, a.xlogy(b), special.xlog1py(a, b), a.logaddexp2(b), a.digamma(), a.erfinv()

    assert_matches_eager(formulas, *pairs(SPECIAL + ORDINARY, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_erfinv_keeps_its_digits_near_zero_and_one(dtype):
    eps = torch.finfo(dtype).eps
    small = torch.logspace(0, 1, 200, base=eps, dtype=dtype)[1:]
    x = torch.cat([small, 1 - small, small * 1e-20, torch.linspace(0.01, 0.99, 99, dtype=dtype)])
    y = Lowered(torch.erfinv)(x).double()
    # One step of Newton's method measures the distance to the true root.
    excess = torch.where(x < 0.5, y.erf() - x, (1 - x.double()) - y.erfc())
    error = excess / (2 / torch.pi**0.5 * torch.exp(-y * y))
    assert (error / y).abs().max() < 8 * eps


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_digamma_across_its_range(dtype, tolerance):
    x = torch.cat([torch.logspace(-6, 12, 200), -torch.arange(40) - 0.3]).to(dtype)
    assert_matches_eager(torch.digamma, x, rtol=tolerance, atol=tolerance)
