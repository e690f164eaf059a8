import math

import pytest
import torch

from tests.lowering.tracing import Lowered, assert_matches_eager


def test_ties_nan_and_infinity():
    def reductions(x):
        extremes = x.argmax(1), x.min(1), x.aminmax(dim=1), x.amax()
        return *extremes, x.nansum(1), x.logsumexp(1), x.count_nonzero(0), x.any(1), x.trace()

    nan, inf = math.nan, math.inf
    rows = [[1, 3, 3, 0], [1, nan, 3, nan], [-inf] * 4, [inf, 1, inf, 0], [0, 0, 0, 0]]
    assert_matches_eager(reductions, torch.tensor(rows))


def test_result_types():
    def reductions(x, flags):
        return x.sum(), x.prod(0), x.any(), flags.sum(1), flags.amax(0), x.sum(dtype=torch.float32)

    x = torch.full((3, 5), 200, dtype=torch.uint8)
    assert_matches_eager(reductions, x, torch.rand(3, 5) < 0.5)


def test_empty_rows():
    def reductions(x):
        return x.sum(1), x.prod(1), x.mean(1), x.all(1), x.logsumexp(1), x.amax(0)

    assert_matches_eager(reductions, torch.ones(3, 0))


def test_variance_under_a_large_mean():
    x = 1e4 + torch.randn(3, 500)
    got = Lowered(lambda x: x.var(1))(x)
    torch.testing.assert_close(got, x.double().var(1).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("count", "fallbacks"), [(3, ()), (100, ["aten.isin.Tensor_Tensor"])])
def test_membership_compares_every_pair_only_among_few(count, fallbacks):
    def among(x, candidates):
        return torch.isin(x, candidates, invert=True), torch.isin(x, 3), torch.isin(2, candidates)

    x = torch.arange(12).view(3, 4)
    assert_matches_eager(among, x, torch.arange(count) * 2.0, fallbacks=fallbacks)
