"""Complex tensors, computed as pairs of real ones."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests import support
from tests.lowering.elements import pairs
from tests.lowering.tracing import Lowered, assert_all_match_eager, assert_matches_eager

each_type = pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])


def numbers(*shape, seed=0, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns.view(1, -1, 1, pairs.shape[-1])).flatten(3).type_as(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_is_one_kernel_each_way(dtype, dynamic):
    calls = [(torch.randn(2, n, 3, 8, dtype=dtype), numbers(n, 4)) for n in (5, 9)[: 1 + dynamic]]
    stats = support.assert_all_match_eager(rotary, calls, dynamic=dynamic)
    assert (stats.graphs, stats.kernels) == (1, 1)
    x, turns = calls[0]
    assert support.assert_matches_eager(rotary, x.requires_grad_(), turns).kernels == 2


def test_a_chain_of_ops_is_one_kernel():
    def chain(z, w, x):
        return ((z * w.conj() + 2j) / (x - z)).t().conj().mul(x[0, 0]).abs().sum(0)

    assert assert_matches_eager(chain, numbers(5, 7), numbers(7), torch.randn(5, 1)).kernels == 1


FORMULAS = {
    "add": lambda z, w: (z + w, z.add(w, alpha=2 - 1j), z + 1.5, z + w.real),
    "subtract": lambda z, w: (z - w, z.sub(w, alpha=3), 1j - z, w.imag - z),
    "multiply": lambda z, w: (z * w, z * 2, z * -1j, z * w.real, z.conj().clone().square()),
    "divide": lambda z, w: (z / w, z / 2, z / w.real, w.real / z),
    "reciprocal": lambda z, w: (z.reciprocal(), 2 / z),
    "compare": lambda z, w: (z == w, z != w, z == 1, z != 1j, z.bool()),
    "negate": lambda z, w: (-z, z.conj_physical(), z.conj().clone()),
    "measure": lambda z, w: (z.abs(), z.angle()),
    "direction": lambda z, w: (z.sgn(),),
    "exponential": lambda z, w: (z.exp(),),
    "build": lambda z, w: (torch.polar(z.real, w.imag), torch.complex(z.imag, w.real)),
    "average": lambda z, w: (torch.stack([z, w]).mean(0), torch.stack([z, w]).sum(0)),
}


@each_type
@pytest.mark.parametrize("name", FORMULAS)
def test_zeros_infinities_and_nan(name, dtype):
    limit = math.log(torch.finfo(dtype).max)
    values = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -2.5, limit + 0.3]
    z = torch.complex(*pairs(values, dtype.to_real()))
    z, w = z.repeat_interleave(len(z)), z.repeat(len(z))
    for got, want in zip(Lowered(FORMULAS[name])(z, w), FORMULAS[name](z, w), strict=True):
        got, want = (torch.view_as_real(x) if x.is_complex() else x for x in (got, want))
        torch.testing.assert_close(got, want, equal_nan=True)


@each_type
def test_division_and_magnitude_do_not_overflow(dtype):
    large, small = torch.finfo(dtype).max / 8, torch.finfo(dtype).tiny * 8
    z = torch.tensor([complex(large, large), complex(small, -small)], dtype=dtype)
    assert_matches_eager(lambda z: (z / (z * 0.5), z.abs(), z.sgn()), z, rtol=1e-6, atol=0)


@each_type
def test_gradients(dtype):
    def loss(z, w, x):
        mixed = torch.where(x > 0, (z * w).exp(), z / w - x) + torch.polar(x.abs(), z.real)
        return mixed, mixed.abs().mean(), (z.angle() * w.imag).sum(), (-z)[1:, 2].sum()

    z, w = numbers(4, 6, dtype=dtype), numbers(6, seed=1, dtype=dtype)
    args = [x.requires_grad_() for x in (z, w, torch.randn(4, 1, dtype=dtype.to_real()))]
    support.assert_matches_eager(loss, *args, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_types_promote_and_parts_broadcast():
    def mixed(z, wide, whole, x):
        made = torch.complex(x[:, :1], x[0]), x.to(torch.complex128), x * 1j, whole + 2j
        return *made, z * wide, z * wide[0, 0], z + whole, z.to(torch.complex128), z.bfloat16()

    wide = numbers(3, 4, dtype=torch.complex128)
    assert_matches_eager(mixed, numbers(3, 4), wide, torch.arange(4), torch.randn(3, 4))


def test_moves_fills_and_sums():
    def moved(z, x, at):
        y = z * 2
        written = y.clone()
        written[1, 1:] = x[0, 1:]
        return (
            (y.flip(0), y.roll(1, 1), y.repeat(2, 1), y.triu(), y[at], y.index_select(1, at)),
            (torch.cat([y, x]), torch.stack(y.chunk(2, 1)), y.t().reshape(-1) + 1, written),
            (F.pad(y, (1, 2)), y.masked_fill(x > 0, 1j), torch.full_like(y, 2 - 3j)),
            (torch.ones_like(y), y.new_zeros(2), y.cumsum(1), y.sum(), y.mean(0, keepdim=True)),
        )

    assert_matches_eager(moved, numbers(3, 4), torch.randn(3, 4), torch.tensor([2, 0]))


@each_type
def test_results_have_eagers_strides_and_aliases(dtype):
    def views(z, image, empty, number):
        y = z.t() * 2
        return y, y.real, y[1:].imag, y.conj(), z.t(), image + 1, empty * 2, number / 3

    image = numbers(2, 3, 4, 5, dtype=dtype).contiguous(memory_format=torch.channels_last)
    rest = [numbers(*shape, dtype=dtype) for shape in [(0, 3), ()]]
    support.assert_matches_eager(views, numbers(3, 8, dtype=dtype)[:, 1::2], image, *rest)


def test_an_input_may_be_conjugated_or_written_to():
    def update(z, w, x):
        old = z * w
        z.mul_(w)
        torch.view_as_complex(x).add_(old)
        return old + z

    fallbacks = ["aten.copy_.default"]
    args = numbers(5), numbers(5, seed=1), torch.randn(5, 2)
    support.assert_matches_eager(update, *args, fallbacks=fallbacks)
    z, w = numbers(5).conj(), numbers(5, seed=1)
    torch.testing.assert_close(support.compiled(torch.mul)(z, w), z * w)


def test_backward_takes_what_it_was_not_traced_with():
    def turned(x):
        return x.conj().t().resolve_conj().contiguous().t().conj()

    z, w = numbers(3, 4).requires_grad_(), numbers(3, 4, seed=1).requires_grad_()
    tangent = numbers(3, 4, seed=2).conj()
    with torch.autograd.graph.saved_tensors_hooks(turned, lambda x: x):
        got = torch.autograd.grad(support.compiled(torch.mul)(z, w), (z, w), tangent)
    torch.testing.assert_close(got, torch.autograd.grad(z * w, (z, w), tangent))


def test_the_storage_around_a_part_is_kept_for_as_strided():
    def peeked(z):
        row = (z + 1)[0]
        return row.slice_scatter(z[1, :1], 0, 0, 1).as_strided((3,), (3,), 1) * 2

    z = numbers(3, 4)
    torch.testing.assert_close(support.compiled(peeked)(z), peeked(z))


def test_ops_between_two_ffts_fuse_at_any_size():
    def filtered(x, response):
        spectrum = torch.fft.rfft(x)
        return torch.fft.irfft((spectrum * response.conj()).conj() / 7 + 1)

    calls = [(torch.randn(n, 16), numbers(9)) for n in (3, 5)]
    ffts = ["aten._fft_r2c.default", "aten._fft_c2r.default"]
    stats = assert_all_match_eager(filtered, calls, dynamic=True, fallbacks=ffts)
    assert (stats.graphs, stats.kernels) == (1, 1)


def test_an_op_with_no_rule_gets_whole_tensors():
    ops = ["aten.mm.default", "aten.sqrt.default"]
    assert_matches_eager(lambda z: ((z + 1) @ z.mH).sqrt() * 2, numbers(3, 3), fallbacks=ops)


def test_gradients_through_a_complex_number():
    z = numbers(3).requires_grad_()
    assert_matches_eager(lambda z: (z * 1j + z / (2 - 1j)).abs(), z)


def test_on_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    args = numbers(3, 5), numbers(5, seed=1, dtype=torch.complex128)
    assert_matches_eager(lambda z, w: (z * z, z / w), *args, options={"target": "triton"})


def test_sizes_that_depend_on_data():
    def chosen(z, mask):
        return (z * 2)[mask] * (z + 1)[mask].conj(), (z - 1)[mask].abs().sum()

    calls = [(numbers(6), torch.arange(6) % n == 0) for n in (2, 7)]
    support.assert_all_match_eager(chosen, calls, fallbacks=["aten.index.Tensor"])


@torch.library.custom_op("complex_test::counted", mutates_args=())
def counted(z: torch.Tensor) -> tuple[int, torch.Tensor]:
    return 3, z * 2


counted.register_fake(lambda z: (3, torch.empty_like(z)))


def test_a_custom_op_gets_and_gives_whole_tensors():
    fallbacks = ["complex_test.counted.default"]
    support.assert_matches_eager(lambda z: counted(z + 1)[1] * 1j, numbers(4), fallbacks=fallbacks)
