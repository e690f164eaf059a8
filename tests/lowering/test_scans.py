import pytest
import torch

from tests.lowering.samples import floats, integers, transposed
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager


def test_values_and_gradients():
    def scanned(x):
        return x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), x.cummax(1), x.cummin(0)

    assert_matches_eager(scanned, transposed(3, 9).requires_grad_())


def test_ties_nan_and_infinities():
    x = torch.tensor(
        [[1, 3, 3, 2], [1, torch.nan, 5, torch.nan], [-torch.inf, -torch.inf, torch.inf, torch.inf]]
    )
    assert_matches_eager(lambda x: (x.cummax(1), x.cummin(1), x.logcumsumexp(1)), x)


def test_types_and_odd_shapes():
    def scanned(whole, number, empty):
        return (
            ((whole > 0).cumsum(1), whole.cumsum(0), whole.cumsum(1, dtype=torch.float64)),
            ((whole > 0).cummax(1), number.cumsum(0), number.cummin(0)),
            (empty.cumsum(0), empty.cumprod(1), empty.cummax(0)),
        )

    assert_matches_eager(scanned, integers(-99, 99, 1, 9).to(torch.int8), floats(), floats(0, 3))


def test_a_sum_of_one_negative_zero_is_positive():
    assert_matches_eager(lambda x: (1 / x.cumsum(1), 1 / x.sum(1)), torch.tensor([[-0.0], [0.0]]))


def test_a_long_sum_of_any_length_does_not_drift():
    calls = [(torch.full((n,), 0.1),) for n in (5, 100_000)]
    assert assert_all_match_eager(lambda x: x.cumsum(0), calls, dynamic=True).graphs == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_sums_across_vector_lanes_are_eagers(dynamic):
    x, counts = torch.randn(4, 75), torch.randint(-9, 9, (4, 75))
    x[0, 9], x[0, 40], x[1, 70], x[2] = torch.inf, -torch.inf, torch.nan, 3e38
    x[2, 2:] *= torch.tensor([-1, 1]).repeat(37)[:-1]

    def scans(x, counts):
        return x.cumsum(1), counts.cumsum(1), counts.int().cummax(1), counts.cumprod(1)

    assert_matches_eager(scans, x, counts, dynamic=dynamic, rtol=2e-7, atol=0)
