"""Where eager's CUDA kernels give other bits than its CPU kernels, or always the same ones."""

import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.support import BF16, assert_like_eager, assert_near, compiled, randn, with_gradients

pytestmark = pytest.mark.gpu

TRUNCATED = partial(torch.div, rounding_mode="trunc")


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float64])
def test_dividing_by_a_number(gpu, dtype):
    def quotients(x, on_the_cpu):
        numbers = (0.1, 255, -1.7, 3.3, 7.7, 0)
        each = [(x / n, TRUNCATED(x, n), x // n) for n in numbers]
        return each, x / on_the_cpu, torch._foreach_div([x], 3.3), torch._foreach_div([x], [7.7])

    x = (torch.arange(-5000, 5000, device=gpu) * 0.1).to(dtype)
    assert_like_eager(quotients, x, torch.tensor(3.3, dtype=torch.float64), share=0)


def test_narrow_floats_beside_numbers(gpu):
    def mixed(x, s):
        return x + 0.1, x * 0.1, x > 0.1, x.clamp(max=0.1), 0.1 - x, x * s, x + s

    assert_like_eager(
        mixed, randn(gpu, 1 << 16, dtype=BF16), torch.tensor(0.1, device=gpu), share=0
    )
    assert_like_eager(lambda x: (x * 50).to(torch.uint8), randn(gpu, 1 << 16))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_an_integer_divided_by_zero(dtype):
    def divided(a, b):
        return [
            f(a, by)
            for f in (operator.floordiv, TRUNCATED, operator.mod, torch.fmod)
            for by in (b, 0)
        ]

    ends = torch.iinfo(dtype)
    values = [ends.min, -(2**32), -(2**31), -3, -1, 0, 1, 3, 2**31, 2**32 - 1, 2**32, ends.max]
    a = torch.tensor([n for n in values if ends.min <= n <= ends.max], dtype=dtype, device="cuda")
    assert_like_eager(divided, a, torch.zeros_like(a))


REPEATABLE = {
    "embedding": lambda table, at: F.embedding(at, table),
    "indexing": lambda table, at: table[at],
    "accumulating": lambda table, at: table.index_put((at,), table[at], accumulate=True),
    "nearest": lambda table, at: F.interpolate(table[None, None], scale_factor=5.0),
    "unfold": lambda table, at: table.unfold(1, 16, 1) * 2,
    "max_pool": lambda table, at: F.max_pool2d(table[None, None], 9, 1),
}


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_run_repeats_where_eagers_does(gpu, name):
    args = randn(gpu, 50, 64, grad=True), torch.randint(50, (40000,), device=gpu)
    function = REPEATABLE[name]
    ours = compiled(function)
    first, *others = [with_gradients(ours, args) for _ in range(5)]
    assert_near(first, with_gradients(function, args), 1e-3)
    assert_near(others, [first] * 4, 0)


def test_deterministic_mode_repeats_the_rest(gpu):
    def sums(rows, groups, signal):
        return rows.new_zeros(37, 8).index_add(0, groups, rows), signal.cumsum(0), rows.mean()

    count = 400_003
    args = randn(gpu, count, 8), torch.randint(37, (count,), device=gpu), randn(gpu, count)
    ours, wanted = compiled(sums), sums(args[0].double(), args[1], args[2].double())
    ours(*args)  # This code must not be used after the switch.
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = [ours(*args) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_near(first, [x.float() for x in wanted], 1e-3)
    assert_near(others, [first] * 4, 0)
