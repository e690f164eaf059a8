import pytest
import torch

from firesteel import pipeline
from firesteel._compat.machine import instruction_set
from firesteel.runtime.listing import format_program
from tests.support import assert_all_match_eager, assert_matches_eager, compiled, recorded_results

pytestmark = pytest.mark.skipif(
    instruction_set() not in ("avx2", "avx512"), reason="the kernel is for AVX2 and AVX-512"
)


def integers(*sizes):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, sizes).float()


@pytest.fixture
def programs(monkeypatch):
    return recorded_results(monkeypatch, pipeline, "write_program")


def test_a_linear_layer_and_its_gradients_skip_the_library(programs):
    args = integers(2, 35, 300), integers(70, 300), integers(70)
    args = [x.requires_grad_() for x in args]
    stats = assert_matches_eager(torch.nn.functional.linear, *args, atol=1e-4, rtol=1e-5)
    assert stats.library_ops == {"aten.addmm.default": 1, "aten.mm.default": 2}
    assert len(programs) == 2 and not any("out=" in format_program(program) for program in programs)


def test_views_batches_and_every_shape_of_bias(programs):
    def products(a, b, c):
        left, right = a[1, 1:, 2:], b[0, 2:]
        return (
            torch.addmm(c[1:], left, right),
            torch.addmm(c[1:, :1], left, right),
            torch.addmm(c[0, 0], left, right),
            torch.addmm(c.t()[:, 1:], right.t(), left.t()),
            a[0, ::2, ::2] @ b[1, ::2, ::2],
            a[0, :1].expand(5, -1) @ b[0],
            torch.baddbmm(c, a, b),
            a @ a.mT,
            a[0, :, :0] @ b[0, :0],
            a[0, :0] @ b[0],
        )

    args = integers(3, 13, 22), integers(3, 22, 37), integers(13, 37)
    assert_matches_eager(products, *args, atol=0, rtol=0)
    assert "out=" not in format_program(programs[0])


def test_dynamic_sizes():
    sizes = (7, 9, 20), (130, 800, 33), (2, 3, 600)
    calls = [(integers(m, k), integers(n, k)) for m, k, n in sizes]
    stats = assert_all_match_eager(lambda x, w: x @ w.t(), calls, dynamic=True, atol=0, rtol=0)
    assert stats.graphs == 1


def test_infinities_stay_in_their_rows_and_columns():
    a, b = integers(9, 11), integers(11, 19)
    a[2, 3], b[5, 18], b[0, 0] = torch.inf, torch.nan, -torch.inf
    assert_matches_eager(torch.mm, a, b)


def test_results_do_not_depend_on_the_number_of_threads():
    a, b, product = torch.randn(200, 900), torch.randn(900, 150), compiled(torch.mm)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3, 4):
        torch.set_num_threads(threads)
        results.append(product(a, b))
    torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], (a.double() @ b.double()).float(), atol=3e-4, rtol=0)


def test_other_products_stay_with_the_library(programs):
    def products(a, b):
        return torch.addmm(a, a, a, alpha=2), a.double() @ a.double(), a @ b

    assert_matches_eager(products, integers(80, 80), integers(80, 3))
    assert format_program(programs[0]).count("out=") == 3
