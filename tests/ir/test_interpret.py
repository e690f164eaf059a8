import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

from firesteel.ir.interpret import UndefinedBehaviour, run_contraction, run_kernel
from firesteel.ir.text import parse_plan
from firesteel.targets import reference
from tests.ir.kernels import BY_NAME, CASES, assert_matches_interpreter, case
from tests.ir.random_kernels import random_cases, seeded
from tests.ir.test_text import CONTRACTIONS


def last_wins(at, rows, out):
    out = out.view(7, 5).clone()
    for row, values in zip(at, rows.view(30, 5)):
        out[row] = values
    return out


# For a kernel of the table, its last buffer as eager computes it from all of them.
EAGER = {
    "broadcast": lambda x, b, s, _: (x.view(9, 40) + b) * s[:, None],
    "transpose": lambda x, _: x.view(45, 70).T,
    "padding": lambda x, _: F.pad(x.view(6, 17), (2, 2)),
    "concatenate": lambda a, b, _: torch.cat([a.view(5, 16), b.view(5, 32)], 1),
    "masked_store": lambda x, mask, out: torch.where(mask, x, out),
    "in_place": lambda x, _: x + 1,
    "gather": lambda at, table, _: table.view(11, 24)[at],
    "column_sum": lambda x, _: x.view(300, 37).sum(0),
    "argmax": lambda x, _: x.view(7, 90).argmax(1),
    "softmax_long": lambda x, _: x.view(4, 9000).softmax(1),
    "cumsum": lambda x, _: x.view(5, 70).cumsum(1),
    "scan_two_loops": lambda x, _: x.view(13, 3).T.flatten().cumsum(0).cummax(0).values.int(),
    "scatter_last_wins": last_wins,
    "scatter_add_i64": lambda at, x, out: out.view(7, 5).index_add(0, at, x.view(30, 5)),
    "scatter_uniform": lambda x, out: out + 9 * x,
}


@pytest.mark.parametrize("name", EAGER)
def test_agrees_with_eager(name):
    tensors, numbers = BY_NAME[name].arguments({})
    expected = EAGER[name](*tensors).flatten()
    run_kernel(BY_NAME[name].kernel, *tensors, *numbers)
    torch.testing.assert_close(tensors[-1], expected, equal_nan=True, rtol=1e-5, atol=1e-5)


def test_an_empty_row_gives_the_identity():
    sums, peaks = torch.ones(2), torch.ones(2)
    run_kernel(BY_NAME["row_sum_symbolic"].kernel, torch.ones(0).bfloat16(), sums, peaks, 2, 0)
    assert sums.tolist() == [0, 0] and peaks.tolist() == [-torch.inf] * 2


def test_elements_count_from_the_data_pointer():
    out = torch.zeros(3)
    run_kernel(BY_NAME["no_loops"].kernel, torch.arange(9.0)[2::2], out[1:])
    assert out.tolist() == [0, 6, 0]


def test_a_failed_check_raises_its_failure():
    tensors, _ = BY_NAME["second_check_fails"].arguments({})
    with pytest.raises(ZeroDivisionError, match="forty-seven"):
        run_kernel(BY_NAME["second_check_fails"].kernel, *tensors)


@pytest.mark.parametrize(
    "body, complaint",
    [
        ("store(p1[i0], load(i64, p0[i0 + 5]))", "element 8 is outside the 8"),
        ("store(p1[i0 - 1], load(i64, p0[i0]))", "element -1 is outside"),
        ("store(p1[i0 // 2], load(i64, p0[i0]))", "two points write one element"),
        ("store(p1[i0], load(i64, p0[j0]))", "two points write one element"),
        ("x = load(i64, p0[0])\nstore(p1[i0], x)\nstore(p1[i0 + 3], x)", "two points"),
        ("scatter(p1[j0], load(i64, p0[i0]), combine='add')", "two rows write one element"),
        ("at = bind(load(i64, p0[i0]), 3)\nstore(p1[i0], load(i64, p0[at]))", r"range\(3\)"),
    ],
)
def test_undefined_behaviour_is_an_error(body, complaint):
    kernel = case("bad", "outer(i0=4), inner(j0=2)", body).kernel
    with pytest.raises(UndefinedBehaviour, match=complaint):
        run_kernel(kernel, torch.arange(8), torch.arange(8))


def test_the_reference_target_runs_the_table_at_any_alignment():
    for each in CASES:
        assert_matches_interpreter(reference.compile_kernels, each, misalign=1)


@seeded(40)
@given(random_cases())
def test_random_kernels_are_well_formed_and_defined(case):
    assert_matches_interpreter(reference.compile_kernels, case)


def test_the_comparison_notices_a_wrong_target():
    def off_by_one(requests, options):
        wrong = case("wrong", "outer(i0=1002)", "store(p1[i0], tanh(load(f32, p0[i0])))")
        return reference.compile_kernels([wrong.request()], options)

    with pytest.raises(AssertionError, match="Mismatched elements: 1 /"):
        assert_matches_interpreter(off_by_one, BY_NAME["tail"])


def test_a_contraction_runs_its_formulas_its_sums_and_its_epilogue():
    x, f, b = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 2, 2), torch.randn(4)
    q, y, z = torch.randint(-9, 9, (8, 20), dtype=torch.int8), torch.empty(80), torch.empty(4, 8)
    for step in parse_plan(CONTRACTIONS).steps:
        run_contraction(step, {"x": x, "f": f, "q": q, "b": b, "y": y, "z": z})
    pixels = torch.conv2d(x, f, b, (2, 1), (0, 1), (1, 2)).permute(0, 2, 3, 1)
    torch.testing.assert_close(z, -pixels.reshape(4, 20) @ q.float().T, atol=1e-3, rtol=1e-4)
