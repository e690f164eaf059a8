import pytest
import torch

from tests.lowering.elements import ORDINARY, SPECIAL, pairs
from tests.lowering.tracing import assert_matches_eager, assert_raises_like_eager


def divisions(a, b):
    return a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a / b


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_signs(dtype):
    assert_matches_eager(divisions, *pairs([-127, -7, -2, -1, 1, 2, 7, 127], dtype))


def test_floats_divide_as_in_python():
    assert_matches_eager(divisions, *pairs(SPECIAL + ORDINARY, torch.float64))


def test_an_integer_zero_divisor_raises():
    x = torch.tensor([4, 2])
    assert_raises_like_eager(lambda a, b: a % b, (x, x), (x, x - 2))


def test_integer_powers_and_oversized_shifts():
    def ops(a, b):
        return a**b, a**5, 2 ** b.abs(), a << b, a >> b

    assert_matches_eager(ops, *pairs([-3, -1, 0, 1, 2, 7, 31, 32, 70], torch.int32))


def test_float_powers():
    def powers(a, b):
        return a**b, *[a**exponent for exponent in (0, 2, 3, 0.5, -0.5, -1, -2, 1.7)]

    assert_matches_eager(powers, *pairs(SPECIAL + ORDINARY, torch.float32))


def test_triton_broadcasts_a_comparison_of_single_numbers(monkeypatch):
    """The gradient of a power combines one with a comparison of every element."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    base, exponent = torch.rand(5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    assert_matches_eager(lambda a, b: a**b, base, exponent, options={"target": "triton"})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_where_one_bit_decides_the_result(dtype):
    def ops(a, b, single):
        by_number = a % 0.3, a.fmod(0.3), 0.3 % a, a // 0.3, a // single
        truncated = [a.div(divisor, rounding_mode="trunc") for divisor in (b, 0.3, single)]
        return *by_number, *truncated, 0.3**a

    a, b = pairs([0.3, -0.3, 0.6172, 3.078, 6.9, -11.25, 15.6, 1], dtype)
    assert_matches_eager(ops, a, b, torch.tensor(0.3), rtol=torch.finfo(dtype).eps, atol=0)
