import pytest
import torch

from tests.lowering.elements import ORDINARY, SPECIAL, pairs
from tests.lowering.tracing import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_parts_of_a_float_are_exact(dtype):
    def parts(a, b):
        kinds = a.signbit(), a.isposinf(), a.isneginf(), a.isfinite()
        rounded = a.round(), a.round(decimals=1), a.round(decimals=-1), a.frac()
        return *kinds, *rounded, *a.frexp(), a.nan_to_num(), a.fmax(b), a.fmin(b), a.copysign(b)

    limits = torch.finfo(dtype)
    ends = [limits.max, limits.tiny, limits.tiny * limits.eps, -limits.tiny / 3]
    assert_matches_eager(parts, *pairs(SPECIAL + ORDINARY + ends, dtype), rtol=0, atol=0)


def test_ldexp_takes_powers_that_a_float_cannot_hold():
    x, power = torch.tensor([1e-40, 3e38, 1.5, 0.0, -1.0]), torch.tensor([200, -260, 3, 9999, 9999])
    assert_matches_eager(lambda x, n: (x.ldexp(n), x.ldexp(n / 7)), x, power, rtol=1e-5, atol=0)


def test_the_next_float_is_one_of_the_same_type():
    def steps(rows):
        return [x.nextafter(x.flip(0)) for x in rows]

    types = (torch.bfloat16, torch.float16, torch.float32)
    rows = [torch.tensor([0, 1, -2.5, torch.inf], dtype=dtype) for dtype in types]
    assert_matches_eager(steps, rows, fallbacks=["aten.nextafter.default"], rtol=0, atol=0)
