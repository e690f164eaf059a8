"""Variances in one sweep over memory: in a loop over the row, and in a row cut into chunks."""

import pytest
import torch
import torch.nn.functional as F

from firesteel.targets import triton as target
from firesteel.targets.choice import Triton
from firesteel.targets.triton.device import H100
from tests.ir.kernels import assert_matches_interpreter, case, sizes
from tests.support import assert_all_match_eager, compiled, recorded_results
from tests.targets.triton.fake_models import kernels_of, programs_for
from tests.targets.triton.support import compile_kernels, cuobjdump, spilled_bytes, variants_of

TRITON = {"target": "triton"}
SPREAD = """
    x = load(f32, p0[{0}])
    centred = sub(x, div(reduce(x, "add"), {1}))
    store(p1[i0], reduce(mul(centred, centred), "add"))
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture(params=["looped", "split"])
def form(request, monkeypatch):
    """Rows are cut as a GPU's are, but into a few chunks, or not at all."""
    appetite = Triton.appetite._replace(tasks=40 if request.param == "split" else 1, launch=0)
    monkeypatch.setattr(Triton, "appetite", appetite)
    return request.param


@pytest.fixture
def loads(monkeypatch):
    """How many loads the generated kernels have, kernel by kernel."""
    results = recorded_results(monkeypatch, target, "compile_kernels")
    return lambda: [
        each.kernel.variants[0].source.text.count("tl.load") for batch in results for each in batch
    ]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("length", [32768, 20011], ids=["even", "with_a_tail"])
def test_a_large_mean_or_an_outlier_costs_no_digits(where, form, loads, length):
    x = randn(5, length) + torch.tensor([0, 1e4, -1e6, 0, 0])[:, None]
    x[3, 0], x[4] = 1e5, 1e30
    got = compiled(lambda x: x.var(1), **TRITON)(x.to(where)).cpu()
    torch.testing.assert_close(got.double(), x.double().var(1), rtol=2e-6, atol=0)
    # A chunk also loads the row's first element, and a second kernel combines the chunks.
    # The odd end of a whole row has a step of its own.
    assert (len(loads()), loads()[0]) == {"looped": (1, 1 + length % 2), "split": (2, 2)}[form]


def test_nan_and_infinity_spread_as_in_eager(where, form):
    x = randn(7, 20011)
    x[0, 0] = x[1, -1] = x[2, 5] = torch.inf
    x[2, 9000] = x[3, 2048] = -torch.inf
    x[4, 77] = torch.nan
    x[5] *= 1e25
    got = compiled(lambda x: x.var(1), **TRITON)(x.to(where)).cpu()
    assert got[:5].isnan().all() and got[5].isinf()
    torch.testing.assert_close(got, x.var(1), equal_nan=True)


def test_norms_of_any_size(where, form):
    def norms(x, mean, variance):
        return (
            F.batch_norm(x, mean, variance, training=True),
            F.group_norm(x + 1, 1),
            F.layer_norm(x * 2, x.shape[1:]),
            torch.var_mean(x.double(), (0, 2)),
        )

    calls = [
        [t.to(where) for t in (randn(*shape) + 3, torch.zeros(shape[1]), torch.ones(shape[1]))]
        for shape in [(5, 2, 4500), (3, 2, 7)]
    ]
    assert_all_match_eager(norms, calls, dynamic=True, options=TRITON, rtol=1e-5, atol=1e-5)


def test_a_row_that_is_updated_in_place_is_not_read_across_chunks(where, form):
    x = randn(2, 20011).to(where)
    assert_all_match_eager(lambda x: x.mul_(2).var(1), [[x]], options=TRITON)


def test_columns_and_empty_rows():
    body = SPREAD.format("i0 + 6*j0", "cast(f32, index(n0))")
    columns = case("columns", "outer(i0=6), inner(j0=n0)", body, *sizes((900,), (1,), (0,)))
    assert variants_of(columns)[0].source.text.count("tl.load") == 1
    assert_matches_interpreter(compile_kernels, columns)


def test_deviations_from_something_else_than_the_mean_keep_their_sweep():
    other = case("other", "outer(i0=2), inner(j0=20000)", SPREAD.format("20000*i0 + j0", 7))
    assert variants_of(other)[0].source.text.count("tl.load") == 2
    assert_matches_interpreter(compile_kernels, other)


@pytest.mark.parametrize(
    "shape, launches", [((64, 64, 56, 56), 3), ((61, 64, 56, 56), 3), ((32, 1024, 32, 32), 1)]
)
def test_batch_norm_for_a_gpu_sweeps_its_input_twice(shape, launches):
    x = torch.empty(shape, device="meta", dtype=torch.bfloat16)
    normalise = torch.ops.aten._native_batch_norm_legit.no_stats
    (program,) = programs_for(H100, lambda x: normalise(x, None, None, True, 0.1, 1e-5)[0], x)
    tuned = [kernel.variants[0] for kernel in kernels_of(program).values()]
    assert len(tuned) == launches and not any(spilled_bytes(each.binary) for each in tuned)
    readers = [each for each in tuned if each.source.types[0] == "*bf16"]
    assert sum(each.source.text.count("in range(") or 1 for each in readers) == 2
    assert all("LDG.E.128" in cuobjdump(each.binary, "-sass") for each in readers)
