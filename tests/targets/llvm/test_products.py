"""Products with one row, whose kernels take rows of the matrix from several places at once."""

import pytest
import torch
import torch.nn.functional as F

from firesteel._compat.machine import using_instruction_set
from firesteel.targets.llvm import function, products
from tests import support
from tests.lowering.tracing import assert_all_match_eager, assert_matches_eager
from tests.targets.llvm.test_contractions import EXACT, integers


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(products, "_FEWEST_ELEMENTS", 0)
    return support.recorded_results(monkeypatch, function, "with_distant_rows")


def sums_in(kernels):
    return [sum(instr.op == "reduce" for instr in kernel.body) for kernel in kernels]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 96), (11, 37), (50, 4400)])
def test_four_rows_at_once(dtype, outputs, inputs, kernels):
    args = [integers(*sizes, dtype=dtype) for sizes in [(1, inputs), (outputs, inputs), (outputs,)]]
    assert_matches_eager(lambda *args: F.linear(*args).relu(), *args, **EXACT)
    assert sums_in(kernels) == [4]


def test_two_rows_each_of_two_matrices(kernels):
    def gated(x, gate, up):
        return F.linear(x, gate.float()).relu() * F.linear(x, up.float())

    weights = [integers(48, 64, dtype=torch.int8) for _ in range(2)]
    assert_matches_eager(gated, integers(1, 64), *weights, **EXACT)
    assert sums_in(kernels) == [4]


@pytest.mark.parametrize(("outputs", "sums"), [(40, 4), (41, 1)])
def test_no_row_is_added_twice_in_place(outputs, sums, kernels):
    def add(total, x, weight):
        total.add_(F.linear(x, weight))

    assert_matches_eager(add, integers(1, outputs), integers(1, 64), integers(outputs, 64), **EXACT)
    assert max(sums_in(kernels)) == sums


@pytest.mark.parametrize("dynamic", [False, True])
def test_bytes_are_multiplied_as_integers(dynamic):
    calls = []
    for depth in (2051, 64, 5):
        x, weight = (torch.randint(-128, 128, (n, depth), dtype=torch.int8) for n in (1, 24))
        x[0, :4], weight[0], weight[1] = -128, -128, 127
        calls.append((x, weight))
    stats = assert_all_match_eager(lambda x, q: torch._int_mm(x, q.T), calls, dynamic, **EXACT)
    assert not stats.library_ops


def test_a_sum_that_the_user_wrote_rounds_each_product():
    x = torch.full((16, 64), 1 + 2.0**-12)
    y = x * torch.tensor([1.0, -1.0]).repeat_interleave(32)
    assert_matches_eager(lambda x, y: (x * y).sum(1), x, y, **EXACT)


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="SSE2 is for x86-64")
def test_without_fused_multiplication():
    with using_instruction_set("sse2"):
        assert_matches_eager(F.linear, integers(1, 70), integers(32, 70), **EXACT)
