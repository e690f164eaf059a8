"""Which divisions and functions are cheaper than eager's, and that nobody can tell."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from firesteel.ir.interpret import run_kernel
from firesteel.targets.triton.shortcuts import with_shortcuts
from tests.ir.kernels import case
from tests.support import compiled as compiled_function
from tests.targets.triton.support import compiled

OPERANDS = "a = load(f32, p0[i0])\nb = load(f32, p1[i0])\n"


@pytest.mark.parametrize(
    "result, is_exact",
    [
        ("div(a, b)", True),
        ("cast(bf16, div(a, b))", False),
        ("cast(f16, mul(div(a, b), a))", False),
        ("cast(bf16, sub(div(a, b), 1))", True),
        ("cast(bf16, floor(div(a, b)))", True),
    ],
)
def test_a_quotient_is_approximate_only_where_16_bits_hide_that(result, is_exact):
    _, ptx = compiled(case("ratio", "outer(i0=64)", f"{OPERANDS}store(p2[i0], {result})"))
    assert ("div.rn.f32" in ptx, "div.full.f32" in ptx) == (is_exact, not is_exact)


def by_a_reduction(op, rows, length):
    lines = f"""
        total = reduce(load(f32, p0[{length}*i0 + j0]), "{op}")
        store(p2[{length}*i0 + j0], div(load(f32, p1[j0]), total))
    """
    return case("share", f"outer(i0={rows}), inner(j0={length})", lines).request().kernel


def test_a_row_divided_by_a_sum_has_the_exact_quotients():
    torch.manual_seed(0)
    edges = [0, 1e-45, 1e-39, 2e-38, 1e-30, 1, 3, 1e30, 2e38, 3.4e38, torch.inf, torch.nan]
    signed = torch.tensor([x * sign for x, sign in itertools.product(edges, (1.0, -1.0))])
    numbers = torch.cat([signed, torch.randn(400) * 2.0 ** torch.randint(-40, 40, (400,))])
    count = len(numbers)
    kernel = with_shortcuts(by_a_reduction("add", count, count))
    assert [instr.op for instr in kernel.body].count("fma") == 2
    terms, got = numbers.diag(), torch.empty(count, count)
    run_kernel(kernel, terms, numbers, got)
    want = numbers / terms.sum(1, keepdim=True)
    is_normal = want.abs() > 1e-30
    torch.testing.assert_close(got, want, rtol=2**-23, atol=2**-149, equal_nan=True)
    assert (got != want)[is_normal].float().mean() < 1e-3
    assert (got.signbit() == want.signbit())[~want.isnan()].all()
    assert got.diag()[numbers.isfinite() & (numbers != 0)].eq(1).all()


def test_a_row_divided_by_its_maximum_is_left():
    kernel = by_a_reduction("maximum", 4, 64)
    assert with_shortcuts(kernel) == kernel


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_gelu_is_as_close_as_libdevices_for_every_input(dtype):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    got = compiled_function(F.gelu, target="triton")(x).double()
    wide = x.float()
    plain = (wide * 0.5 * (1 + (wide * 0.5**0.5).erf())).to(dtype).double()
    exact = x.double() * 0.5 * torch.erfc(x.double() * -(0.5**0.5))
    assert got.isnan().equal(plain.isnan()) and got.isinf().equal(plain.isinf())
    assert (got.signbit() == plain.signbit())[~plain.isnan()].all()
    # A number that lies between two of the type may round either way.
    allowed = (plain - exact).abs() + 1e-6 * exact.abs() + 6e-8 * x.double().abs()
    assert ((got - exact).abs() <= allowed)[plain.isfinite()].all()
