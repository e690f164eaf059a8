import itertools
import math

import pytest
import torch

from tests import support
from tests.lowering.elements import ORDINARY, SPECIAL, pairs
from tests.lowering.tracing import Lowered, assert_matches_eager

DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float32)


def test_promotion_between_tensors_and_numbers():
    def mix(rows):
        wide = torch.tensor(2.5, dtype=torch.float64)
        results = [a + b for a, b in itertools.combinations(rows, 2)]
        return results + [r for x in rows for r in (x * 3, x + 1.5, x * wide, x < 1.5)]

    assert_matches_eager(mix, [torch.tensor([0, 1, 100]).to(dtype) for dtype in DTYPES])


def test_nan_and_infinity():
    def ops(a, b):
        extremes = torch.maximum(a, b), torch.minimum(a, b), a.clamp(b, -b), a.clamp(3, 1)
        return *extremes, a.sub(b, alpha=2), a.sign(), a.heaviside(b), a.logical_xor(b), a >= b

    assert_matches_eager(ops, *pairs(SPECIAL + ORDINARY, torch.float32))


def test_a_number_in_the_place_of_a_tensor_wraps():
    x = torch.tensor([-100, 44, 100], dtype=torch.int8)
    assert_matches_eager(lambda x: (x + 300, x * 300, x < 300, x == 300, x & 300), x)


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.int8, lambda x: x.add(x, alpha=300)),
        (torch.int8, lambda x: x.masked_fill(x > 0, 300)),
        (torch.int8, lambda x: x.scatter(0, x.long(), 300)),
        (torch.int8, lambda x: x.index_fill(0, x.long(), 300)),
        (torch.int8, lambda x: x.index_add(0, x.long(), x, alpha=300)),
        (torch.uint8, lambda x: torch.full_like(x, -1.0)),
        (torch.float16, lambda x: x.clamp(max=1e10)),
        (torch.float16, lambda x: x.masked_fill(x > 0, -1e9)),
        (torch.float32, lambda x: x.clone().fill_(1e300)),
        (torch.int32, lambda x: torch.nn.functional.pad(x, (1, 1), value=1e10)),
    ],
)
def test_a_factor_a_limit_or_a_fill_that_overflows_raises(dtype, function):
    for run in (function, Lowered(function)):
        with pytest.raises(RuntimeError, match="overflow"):
            run(torch.ones(3, dtype=dtype))


def test_a_size_that_overflows_raises_when_it_does():
    f = Lowered(lambda x: torch.full((2,), x.shape[0], dtype=torch.int8), dynamic=True)
    assert f(torch.ones(127)).tolist() == [127, 127]
    with pytest.raises(RuntimeError):
        f(torch.ones(128))


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (torch.float16, [2.5, -math.inf, math.nan], [-1e9]),
        (torch.uint8, [-3, 255], [256, -256]),
        (torch.int8, [-128.0], [128.0, math.nan, math.inf]),
    ],
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, value: x.masked_fill(x > 0, value),
        lambda x, value: x.index_fill(0, x.long(), value),
        lambda x, value: x.new_full((2,), value.item()),
    ],
)
def test_a_fill_from_a_tensor_raises_when_it_overflows(function, dtype, good, bad):
    x, ours = torch.ones(3, dtype=dtype), Lowered(function)
    for value in map(torch.tensor, good):
        torch.testing.assert_close(ours(x, value), function(x, value), equal_nan=True)
    for value, run in itertools.product(map(torch.tensor, bad), (function, ours)):
        with pytest.raises(RuntimeError):
            run(x, value)


def test_one_narrow_float_overflows_however_it_is_filled():
    def fills(x):
        return x.clone().fill_(1e9), torch.full_like(x, -1e300), x.new_full((1,), 70_000)

    assert_matches_eager(fills, torch.tensor(1, dtype=torch.float16))


def test_where_lets_a_narrow_float_overflow():
    x = torch.tensor([-1, 1], dtype=torch.float16)
    assert_matches_eager(lambda x: torch.where(x > 0, x, -1e9), x)


def test_the_gradient_of_sgn_has_no_memory_to_read():
    x = torch.randn(100, requires_grad=True)
    support.compiled(lambda x: x.sin() * 2)(x).sgn().sum().backward()
    assert not x.grad.any()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert support.compiled(lambda x: x + 1)(zeros).tolist() == [1] * 100


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_beside_narrow_floats_is_rounded_where_eager_rounds_it(dtype):
    def ops(x, large):
        shrunk = torch.ops.aten.hardshrink_backward(x, x, 0.3)
        return x - 0.3, x.add(x, alpha=0.3), x * 0.3, x * large, x / large, shrunk

    x = torch.tensor([0.3, -0.3, 0.1, 7.3, 60.0, 1e-3] * 16, dtype=dtype)
    assert_matches_eager(ops, x, torch.tensor(1e5), rtol=0, atol=0)
