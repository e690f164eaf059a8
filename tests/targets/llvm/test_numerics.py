"""How exact the CPU target's own functions, casts and sums are."""

import math

import numpy
import pytest
import torch

from firesteel.context.options import Options
from firesteel.targets.llvm import compile_kernels
from firesteel.targets.llvm.functions import FLOAT32
from firesteel.targets.llvm.isa import CPUS, host
from tests.ir.kernels import case

ULPS = {"exp": 2.5, "tanh": 3, "erf": 3.5, "erfc": 7, "log2": 2.5}  # The others are within 2.
CONVERTERS = [host()] if host().is_arm else [host(), CPUS["sse2"]]


def launch(loops, body, *tensors, cpu=None):
    request = case("kernel", loops, body).request()
    compile_kernels([request], Options(), cpu)[0].kernel.load()(*tensors)


def mapped(expression, x, dtype=torch.float32, source="f32", cpu=None):
    result = torch.empty(len(x), dtype=dtype)
    body = f"x = load({source}, p0[i0])\nstore(p1[i0], {expression})"
    launch(f"outer(i0={len(x)})", body, x, result, cpu=cpu)
    return result


def around(points, count=40):
    """The neighbouring float32 on both sides of each point, and their negatives."""
    bits = torch.tensor(points).view(torch.int32)[:, None] + torch.arange(-count, count).int()
    near = bits.flatten().view(torch.float32)
    return torch.cat([near, -near])


def assert_same_floats(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@pytest.mark.parametrize("function", FLOAT32)
def test_function_is_within_its_error_everywhere(function):
    everywhere = torch.arange(-(1 << 31), 1 << 31, 40009).int().view(torch.float32)
    # Where results overflow, become denormal, vanish or saturate, and where the method changes.
    edges = [0.0, 2.0**-126, 1.0, 4.0, 9.5, 18.0, 87.3365, 88.72284, 103.972, 104.6, 128.0, 150.0]
    turns = [math.pi / 2 * n for n in (1, 2, 3, 161, 52174, 63661)]
    x = torch.cat(
        [everywhere, torch.linspace(-10, 10, 50001), around([*edges, *turns, 1e5, math.inf])]
    )
    got, exact = mapped(f"{function}(x)", x), getattr(torch, function)(x.double())
    special = ~exact.float().isfinite() | (exact == 0)
    assert_same_floats(got[special], exact.float()[special])
    place = torch.frexp(exact.abs().clamp(min=2.0**-126)).exponent.double() - 24
    assert ((got - exact).abs() / 2**place)[~special].max() <= ULPS.get(function, 2)


@pytest.mark.parametrize("dtype, name", [(torch.float32, "f32"), (torch.float64, "f64")])
def test_square_root_is_the_nearest_float(dtype, name):
    x = torch.linspace(0, 4, 10001, dtype=dtype)
    nearest = torch.tensor([math.sqrt(each) for each in x.tolist()], dtype=dtype)
    assert_same_floats(mapped("sqrt(x)", x, dtype, name), nearest)


def test_functions_saturate_exactly_and_never_overshoot():
    x = torch.linspace(3, 12, 100001)
    for function in ("tanh", "erf"):
        y = mapped(f"{function}(x)", x)
        assert y.max() == 1 and (y[x > 9.1] == 1).all()
    assert mapped("exp(x)", torch.zeros(2)).tolist() == [1, 1]
    assert mapped("cos(x)", torch.zeros(2)).tolist() == [1, 1]
    powers = torch.arange(-149.0, 128)
    assert torch.equal(mapped("log2(exp2(x))", powers), powers)


def test_softmax_takes_a_shorter_exp_with_the_same_values():
    x = torch.cat([torch.linspace(-110, 0, 30001), torch.tensor([-math.inf, -3e38])])
    result = torch.empty_like(x)
    body = 'x = load(f32, p0[j0])\nstore(p1[j0], exp(sub(x, reduce(x, "maximum"))))'
    launch(f"inner(j0={len(x)})", body, x, result)
    assert_same_floats(result, mapped("exp(x)", x))


@pytest.mark.parametrize("cpu", CONVERTERS, ids=lambda cpu: cpu.name)
@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_narrow_float_widens_and_every_tie_rounds_as_in_eager(name, dtype, cpu):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    wide = every.float()
    assert_same_floats(mapped("cast(f32, x)", every, source=name, cpu=cpu), wide)
    ties = ((wide.double() + wide.roll(1).double()) / 2).float()
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1]).int().view(torch.float32)
    x = torch.cat([wide, ties, ties.nextafter(wide), ties.nextafter(wide.roll(1)), nans])
    x = torch.cat([x, around([65520.0, 3.39617752e38, 2.0**-25])])
    assert_same_floats(mapped(f"cast({name}, x)", x, dtype, cpu=cpu), x.to(dtype))


@pytest.mark.parametrize(
    "expression",
    ["mul(x, 2)", "sub(x, x)", "exp(x)", "tanh(x)", "erf(x)", "rsqrt(x)", "maximum(x, neg(x))"],
)
def test_nan_survives_rounding_to_bfloat16(expression):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    wide = expression.replace("(x", "(cast(f32, x)").replace(" x)", " cast(f32, x))")
    rounded = mapped(f"cast(bf16, {wide})", every, torch.bfloat16, "bf16")
    assert_same_floats(rounded, mapped(expression, every.float()).bfloat16())


def test_nan_of_a_maximum_survives_rounding_to_bfloat16():
    x, result = torch.ones(40).bfloat16(), torch.empty(1).bfloat16()
    x[11] = math.nan
    body = 'store(p1[0], cast(bf16, reduce(cast(f32, load(bf16, p0[j0])), "maximum")))'
    launch("inner(j0=40)", body, x, result)
    assert result.isnan().all()


def test_a_product_is_rounded_before_it_is_added():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(mapped("sub(mul(x, x), 1)", x), x * x - 1)


def test_small_integers_wrap_from_floats():
    x = torch.tensor([-1.0, -3.7, 300.0, 255.9] * 5)
    assert torch.equal(mapped("cast(u8, x)", x, torch.uint8), x.long().to(torch.uint8))


@pytest.mark.parametrize("columns", [1, 16, 80])
def test_long_sums_keep_their_precision(columns):
    rows = 4_000_000 // columns
    x, result = torch.full([rows, columns], 0.1), torch.empty(columns)
    body = f'store(p1[i0], reduce(load(f32, p0[{columns}*j0 + i0]), "add"))'
    if columns == 1:
        launch(f"inner(j0={rows})", body.replace("i0", "0"), x, result)
    else:
        launch(f"outer(i0={columns}), inner(j0={rows})", body, x, result)
    torch.testing.assert_close(result, x[0] * rows, rtol=1e-6, atol=0)


def paired(function, a, b, name="f32"):
    result = torch.empty_like(a)
    body = f"store(p2[i0], {function}(load({name}, p0[i0]), load({name}, p1[i0])))"
    launch(f"outer(i0={len(a)})", body, a, b, result)
    return result


@pytest.mark.parametrize("dtype, name", [(torch.float32, "f32"), (torch.float64, "f64")])
def test_the_remainder_and_the_next_float_are_exact(dtype, name):
    torch.manual_seed(0)
    kind = torch.finfo(dtype)
    edges = [0.0, kind.tiny * kind.eps, kind.tiny, 0.1, 1, 3, 1 / kind.eps, kind.max, math.inf]
    edges = torch.tensor([*edges, *[-x for x in edges], math.nan], dtype=dtype)
    a, b = torch.cartesian_prod(edges, edges).T
    # Multiples and their neighbours, whose quotients round to whole numbers.
    units = torch.randn(3000, dtype=dtype) * 10.0 ** torch.randint(-40, 20, (3000,)).to(dtype)
    near = units * (2 ** (torch.rand(3000, dtype=dtype) * (2 - math.log2(kind.eps)))).round()
    a = torch.cat([a, near, near.nextafter(0 * near), near.nextafter(2 * near), near * 0.77])
    b = torch.cat([b, units.repeat(4)])
    with numpy.errstate(all="ignore"):
        exact = torch.from_numpy(numpy.fmod(a.numpy(), b.numpy()))
    assert_same_floats(paired("rem", a, b, name), exact)
    assert_same_floats(paired("nextafter", a, b, name), a.nextafter(b))


def test_logaddexp_is_near_the_exact_value():
    edges = torch.tensor(
        [-math.inf, -3e38, -104.0, -20, -1e-3, 0, 0.7, 30, 3e38, math.inf, math.nan]
    )
    a, b = torch.cartesian_prod(*[torch.cat([edges, torch.linspace(-9, 9, 50)])] * 2).T.contiguous()
    exact = torch.logaddexp(a.double(), b.double()).float()
    torch.testing.assert_close(
        paired("logaddexp", a, b), exact, equal_nan=True, rtol=4e-7, atol=2e-7
    )
