"""The extension's kernel with formulas inside it, and as a convolution."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel import pipeline
from firesteel._compat import machine
from firesteel._compat.machine import instruction_set
from firesteel.context.options import Options
from firesteel.runtime import pages
from firesteel.runtime.prologue import Recipe
from firesteel.targets import choice
from firesteel.targets.llvm import contraction, matrices, pairs, prebuilt
from tests import support
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager

pytestmark = pytest.mark.skipif(
    instruction_set() not in ("avx2", "avx512"), reason="the kernel is for AVX2 and AVX-512"
)
EXACT = {"atol": 0, "rtol": 0}
LAST = torch.channels_last


def integers(*sizes, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, sizes).to(dtype)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Gathers each contraction's own call, or None. Work of any size or kind is the kernel's."""
    torch.manual_seed(0)
    monkeypatch.setattr(contraction, "_SMALLEST_FUSED", 0)
    monkeypatch.setattr(matrices, "FEWEST_FILTERS", 8)
    monkeypatch.setattr(choice, "library_multiplies_natively", lambda dtype: False)
    return support.recorded_results(monkeypatch, contraction, "own_call")


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("sizes", [(5, 7, 19), (100, 800, 40), (790, 20, 528)])
def test_bias_activation_and_residual_run_inside(sizes, threads):
    def layer(x, w, bias, residual, by_row, by_column):
        return (F.linear(x, w, bias).relu() + residual) * by_row - by_column

    m, k, n = sizes
    args = [integers(*shape) for shape in [(m, k), (n, k), (n,), (m, n), (m, 1), (n,)]]
    assert assert_matches_eager(layer, *args, **EXACT).kernels == 0


@pytest.mark.parametrize(
    "function, kernels",
    [
        (lambda a, b, c: ((p := a @ b), p.abs()), 0),
        (lambda a, b, c: (((p := a @ b) + 1).double(), p > 0), 0),
        (lambda a, b, c: c.add_(a @ b)[:0] + 1, 0),
        (lambda a, b, c: c[:, :12].copy_((a @ b[:, :12]).abs())[:0] + 1, 0),
        (lambda a, b, c: torch.where(c > 0, a @ b, c[0]), 0),
        (lambda a, b, c: (a.view(2, 12, 24) @ b.view(2, 24, 12)) * c[:2, None, :12], 0),
        (lambda a, b, c: b.add_(a @ b)[:0] + 1, 1),
        (lambda a, b, c: (p := a @ b) + p.T, 1),
        (lambda a, b, c: a @ b + c.T, 1),
        (lambda a, b, c: (a @ b).tril(), 1),
        (lambda a, b, c: (a @ b).sum(1), 1),
    ],
)
def test_only_a_follower_that_walks_along_rows_is_an_epilogue(function, kernels):
    args = [integers(24, 24) for _ in range(3)]
    assert assert_matches_eager(function, *args, **EXACT).kernels == kernels


def test_an_epilogue_calls_a_library_function():
    args = integers(9, 4), integers(4, 24)
    assert assert_matches_eager(lambda a, b: (a @ b).atan(), *args).kernels == 0


def test_layers_of_any_width_share_their_code(launches):
    def layers(x, a, b):
        return ((x @ a).relu() @ b).relu()

    assert_matches_eager(layers, integers(5, 9), integers(9, 32), integers(32, 48), **EXACT)
    assert launches[0].target is launches[1].target and launches[0].code


@pytest.mark.parametrize("sizes", [(4, 7, 19), (3, 1040, 70), (50, 300, 530)])
@pytest.mark.parametrize("by_rows", [False, True])
def test_a_quantised_weight_is_never_stored(sizes, by_rows, threads):
    m, k, n = sizes
    q = integers(k, n, dtype=torch.int8) if by_rows else integers(n, k, dtype=torch.int8).T
    args = integers(m, k), q, integers(n)
    stats = assert_matches_eager(lambda x, q, scale: x @ (q.float() * scale), *args, **EXACT)
    assert stats.kernels == 0


@pytest.mark.parametrize(
    "rows, depth, group", [(2, 32, 32), (5, 1280, 32), (20, 896, 128), (13, 48, 16)]
)
def test_a_scale_for_each_group_of_terms(rows, depth, group, threads):
    def product(x, q, scales, zeros):
        return x @ ((q.view(70, -1, group).float() - zeros) * scales).view(70, -1).T

    settings = [integers(70, depth // group, 1) for _ in range(2)]
    args = integers(rows, depth), integers(70, depth, dtype=torch.int8), *settings
    assert assert_matches_eager(product, *args, **EXACT).kernels == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bytes_keep_their_values_in_narrow_floats(dtype):
    every = torch.arange(256)
    args = every.to(torch.int8), every.to(torch.uint8), every > 9
    assert_matches_eager(lambda *xs: [(x.to(dtype), x.to(dtype) * 3) for x in xs], *args, **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_summed_in_float32_and_rounded_once(dtype, launches):
    def products(x, w, bias, batch):
        return F.linear(x, w, bias) * 3, batch @ batch.mT, batch @ w[:, :12].T.expand(2, -1, -1)

    shapes = (9, 900), (24, 900), (24,), (2, 10, 12)
    x, w, bias, _ = args = [integers(*shape, dtype=dtype) * 3 for shape in shapes]
    got = support.compiled(products)(*args)
    wide = (x.double() @ w.double().T + bias).to(dtype) * 3
    torch.testing.assert_close(got, (wide, *products(*args)[1:]), **EXACT)
    assert len(launches) == 3 and all(launches)


@pytest.mark.parametrize("by_rows", [False, True])
def test_products_of_bytes_are_exact(by_rows, monkeypatch):
    kernels, calls = support.recorded_results(monkeypatch, prebuilt, "int8_kernel"), []
    for rows, depth, columns in [(2, 40, 24), (30, 3072, 100), (7, 1031, 5), (3, 9, 2)]:
        a, b = (torch.randint(-128, 128, (n, depth), dtype=torch.int8) for n in (rows, columns + 1))
        a[0], b[1], b[2] = -128, -128, 127
        calls.append((a, b.T.contiguous().T if by_rows else b))
    assert_all_match_eager(lambda a, b: torch._int_mm(a, b[1:].T), calls, dynamic=True, **EXACT)
    assert kernels and all(kernels)


@pytest.mark.parametrize(("feature", "is_own"), [("avx512_f", True), ("avx512_bf16", False)])
def test_a_bfloat16_prompt_goes_to_the_library_only_with_dot_products(feature, is_own, monkeypatch):
    monkeypatch.setattr(choice, "library_multiplies_natively", machine.library_multiplies_natively)
    monkeypatch.setattr(machine, "instruction_set", lambda: "avx512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    target = choice.Llvm(Options())
    assert target.widens_matmul(torch.bfloat16, 128) == is_own
    assert target.widens_matmul(torch.bfloat16, 4) and target.widens_matmul(torch.float16, 128)


def test_formulas_with_dynamic_sizes():
    sizes = (7, 9, 20), (130, 800, 33), (2, 3, 600)
    calls = [(integers(m, k), integers(n, k, dtype=torch.int8)) for m, k, n in sizes]
    stats = support.assert_all_match_eager(
        lambda x, q: (x @ q.float().t()).relu(), calls, dynamic=True, **EXACT
    )
    assert (stats.graphs, stats.kernels) == (1, 0)


def test_the_interpreter_runs_the_same_formulas(monkeypatch):
    programs = support.recorded_results(monkeypatch, pipeline, "write_program")
    calls = [(integers(m, 6), integers(5, 6, dtype=torch.int8)) for m in (3, 4)]
    stats = support.assert_all_match_eager(
        lambda x, q: (x @ q.float().t()).relu(), calls, True, options={"target": "interpreter"}
    )
    assert stats.kernels == 0 and len(programs) == 1


def random_convolution(chance):
    groups, channels, filters = chance.choice(
        [(1, 3, 16), (1, 40, 24), (1, 70, 275), (2, 9, 11), (8, 1, 1), (59, 1, 1), (3, 1, 8)]
    )
    size, stride, dilation = ([chance.randint(1, most) for _ in "hw"] for most in (5, 3, 2))
    size[1] = max(size[1], 2)  # Or else it may be lowered as a matmul.
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    settings["padding"] = [chance.randint(0, 4), chance.randint(1, 4)]
    plane = [(n - 1) * spacing + chance.randint(2, 14) for n, spacing in zip(size, dilation)]
    x = integers(chance.randint(1, 3), groups * channels, *plane).to(memory_format=LAST)
    weight = integers(groups * filters, channels, *size)
    weight = weight.to(memory_format=LAST) if chance.random() < 0.4 else weight
    return (x, weight, integers(groups * filters))[: chance.randint(2, 3)], settings


@pytest.mark.parametrize("seed", range(4))
def test_random_convolutions(seed, threads, launches):
    chance = random.Random(seed)
    cases = [random_convolution(chance) for _ in range(8)]

    def convolutions(operands):
        return [F.conv2d(*args, **case[1]).relu() for args, case in zip(operands, cases)]

    stats = assert_matches_eager(convolutions, [case[0] for case in cases], **EXACT)
    assert stats.kernels == 0 and len(launches) == len(cases) and all(launches)


def test_a_large_image_and_a_wide_depthwise_window(threads, launches):
    def convolutions(x, dense, wide, depthwise):
        return F.conv2d(x, dense, padding=1) + 1, F.conv2d(wide, depthwise, padding=8, groups=300)

    x, wide = (integers(*s).to(memory_format=LAST) for s in ((2, 35, 23, 19), (1, 300, 6, 7)))
    args = x, integers(16, 35, 3, 3), wide, integers(300, 1, 16, 16)
    assert_matches_eager(convolutions, *args, **EXACT)
    assert len(launches) == 2 and all(launches)


def test_what_is_not_finite_stays_under_its_windows():
    x = integers(1, 16, 7, 7).to(memory_format=LAST)
    x[0, 3, 0, 6], x[0, 15, 6, 0] = torch.nan, torch.inf

    def convolutions(x, dense, depthwise):
        return F.conv2d(x, dense, padding=1).relu(), F.conv2d(x, depthwise, groups=16).relu()

    assert_matches_eager(convolutions, x, integers(8, 16, 3, 3), integers(16, 1, 3, 3))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_frozen_filters_are_read_in_their_panels(dynamic, threads, launches):
    def layer(*args, **settings):
        return nn.Conv2d(*args, **settings), nn.BatchNorm2d(args[1]), nn.ReLU()

    model = nn.Sequential(
        *layer(3, 64, (3, 5), stride=2, padding=2),
        *layer(64, 120, 1),
        *layer(120, 300, 3, padding=1),
        *layer(300, 64, 1, stride=2),
    )
    model = model.eval().to(memory_format=LAST)
    frozen = support.compiled(model, dynamic, freeze=True)
    with torch.no_grad():
        for x in (torch.randn(2, 3, 9, 12), torch.randn(3, 3, 11, 8))[: 1 + dynamic]:
            x = x.to(memory_format=LAST)
            torch.testing.assert_close(frozen(x), model(x), atol=1e-5, rtol=1e-4)
    assert len(launches) == 4 and firesteel.stats().kernels == 0
    assert [call.args[2].rank for call in launches] == [5] * 4


@pytest.mark.parametrize("depth, columns", [(40, 128), (8300, 70)])
def test_a_frozen_linear_weight_is_packed_once(depth, columns, threads, launches, monkeypatch):
    monkeypatch.setattr(pages, "can_watch", lambda: True)
    folded = support.recorded_results(monkeypatch, Recipe, "compute")
    layer = nn.Linear(depth, columns).requires_grad_(False)
    layer.load_state_dict({"weight": integers(columns, depth), "bias": integers(columns)})

    def forward(x, y):
        return layer(x).relu(), layer(y)

    args = integers(50, depth), integers(3, depth)
    with torch.no_grad():
        torch.testing.assert_close(
            support.compiled(forward, freeze=True)(*args), forward(*args), **EXACT
        )
    assert [[x.dim() for x in results] for results in folded] == [[3]]
    assert len(launches) == 2 and all(launches) and firesteel.stats().kernels == 0


@pytest.mark.parametrize("sizes", [(3, 48, 17, 15), (1, 40, 7, 61)])
def test_an_epilogue_meets_each_result_of_a_square_once(sizes, threads, launches):
    def layer(x, weight, bias):
        return F.conv2d(x, weight, bias, padding=1) * 2 + x

    x, channels = integers(*sizes).to(memory_format=LAST), sizes[1]
    args = x, integers(channels, channels, 3, 3), integers(channels)
    assert assert_matches_eager(layer, *args, **EXACT).kernels == 0 and all(launches)


def test_squares_are_as_close_to_float64_as_eager_and_keep_outliers_under_their_windows():
    x = torch.randn(2, 128, 14, 14).relu().to(memory_format=LAST)
    weight = torch.randn(64, 128, 3, 3)
    x[0, 5, 3, 4], x[1, 9, 8, 7], x[1, 0, 1, 1] = 1e30, torch.inf, 3e38
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    got = support.compiled(lambda x, weight: F.conv2d(x, weight, padding=1))(x, weight)
    eager, is_usual = F.conv2d(x, weight, padding=1), exact.abs() < 1e3
    assert torch.equal(got.isinf(), eager.isinf()) and not got.isnan().any()
    ours, theirs = ((y - exact)[is_usual].square().mean().sqrt() for y in (got, eager))
    assert ours < 2 * theirs


@pytest.mark.parametrize(
    "function, kernels",
    [
        (lambda a, b, c: torch.cat([a @ b, (a @ c).relu()], 1), 0),
        (lambda a, b, c: torch.cat([a @ b[:, :19], a @ c, (b @ c).abs()], 1), 0),
        (lambda a, b, c: torch.cat([a[:5], (p := a @ b) + 1, a @ c, p[:3]]), 2),
        (lambda a, b, c: torch.cat([a[:, :7], a @ b], 1), 1),
        (lambda a, b, c: torch.cat([(p := a @ b), p @ c], 1), 1),
        (lambda a, b, c: torch.cat([(a @ b) * (p := c @ c), p[:, :9]], 1), 1),
    ],
)
def test_products_are_written_straight_into_a_cat(function, kernels, threads):
    args = [integers(24, 24) for _ in range(3)]
    assert assert_matches_eager(function, *args, **EXACT).kernels <= kernels


def test_convolutions_are_written_straight_into_a_cat(threads, launches):
    def branches(x, point, square, depthwise):
        outer = F.conv2d(x, depthwise, padding=2, groups=40)
        return torch.cat([F.conv2d(x, point).relu(), F.conv2d(x, square, padding=1), outer], 1)

    x = integers(2, 40, 9, 8).to(memory_format=LAST)
    args = x, integers(24, 40, 1, 1), integers(48, 40, 3, 3), integers(40, 1, 5, 5)
    assert assert_matches_eager(branches, *args, **EXACT).kernels == 0
    assert len({call.args[0].buffer for call in launches}) == 1


def test_a_later_write_to_the_same_place_stays_later():
    def overwrite(a, b, c):
        product, result = a @ b, torch.empty(24, 48)
        result[:, :30] = c @ torch.cat([a, b[:, :6]], 1)
        result[:, 24:] = product
        return result

    assert_matches_eager(overwrite, *[integers(24, 24) for _ in range(3)], **EXACT)


def expanded_then_depthwise(x, up, bias, window, settings, keeps=False):
    wide = F.conv2d(x, up, bias).relu()
    result = F.conv2d(wide, window, bias, groups=len(window), **settings).clamp(max=30)
    return (result, wide) if keeps else result


@pytest.fixture
def paired(monkeypatch):
    monkeypatch.setattr(pairs, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(pairs, "_FEWEST_WINDOWS", 0)
    return support.recorded_results(monkeypatch, pairs, "paired_call")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("taps", "settings"),
    [
        (3, {"padding": 1}),
        (5, {"padding": 2, "stride": 2}),
        (2, {"stride": 3}),
        (3, {"padding": 7, "dilation": 2}),
    ],
)
def test_a_depthwise_window_takes_a_matmuls_lines_as_they_come(taps, settings, threads, paired):
    weights = integers(136, 8, 1, 1), integers(136), integers(136, 1, taps, taps)
    images = [integers(*sizes).to(memory_format=LAST) for sizes in [(2, 8, 41, 70), (3, 8, 9, 400)]]
    function, before = partial(expanded_then_depthwise, settings=settings), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        support.assert_all_match_eager(function, [(x, *weights) for x in images], None, **EXACT)
    finally:
        torch.set_num_threads(before)
    assert len(paired) == 2 and all(paired)


def test_an_image_that_is_needed_again_is_stored(paired):
    x, weights = integers(1, 8, 9, 9).to(memory_format=LAST), [integers(16, 8, 1, 1), integers(16)]
    function = partial(expanded_then_depthwise, settings={}, keeps=True)
    assert_matches_eager(function, x, *weights, integers(16, 1, 3, 3), **EXACT)
    assert paired == [None]


def test_a_pair_does_not_overwrite_its_own_input(paired):
    def update(x, *weights):
        x.add_(expanded_then_depthwise(x, *weights, settings={"padding": 1}))

    x = integers(1, 64, 40, 200).to(memory_format=LAST)
    weights = integers(64, 64, 1, 1), integers(64), integers(64, 1, 3, 3)
    assert_matches_eager(update, x, *weights, **EXACT)
    assert paired == [None]
