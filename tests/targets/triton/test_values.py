"""Generated code, in Triton's interpreter, against the IR's."""

import pytest
import torch
from hypothesis import given

from firesteel.context.options import Options
from firesteel.errors import CompileError
from firesteel.targets.triton import blocks, variants
from tests.ir.kernels import (
    BY_NAME,
    CASES,
    OP_CASES,
    SOFTMAX,
    assert_matches_interpreter,
    case,
    each_of,
    sizes,
)
from tests.ir.random_kernels import random_cases, seeded
from tests.targets.triton.support import compile_kernels, variants_of

WITH_ROWS = [each for each in CASES if each.kernel.inner]
SCATTERS = [each for each in CASES if any(instr.op == "scatter" for instr in each.kernel.body)]


@each_of(CASES)
def test_the_table(case):
    assert_matches_interpreter(compile_kernels, case)


def test_every_op_in_every_type():
    for each in OP_CASES:
        assert_matches_interpreter(compile_kernels, each)


@pytest.mark.slow
def test_rows_that_take_many_steps(monkeypatch):
    def short_steps(tiling, gpu, any_row=False):
        step = 1 if tiling.ordered else max(1 << tiling.sizes[-1].bit_length() >> 2, 4)
        return blocks.BlockShape((2, step)[-len(tiling.sizes) :], 1)

    monkeypatch.setattr(variants, "choose_block", short_steps)
    for each in WITH_ROWS:
        assert_matches_interpreter(compile_kernels, each)


def test_unaligned_tensors_and_wide_indices():
    for each in CASES:
        if len(each.launches) > 1 or each.name in ("gather", "padding", "layer_norm"):
            assert_matches_interpreter(compile_kernels, each, misalign=1)


def test_deterministic_scatters_use_no_float_atomics():
    torch.use_deterministic_algorithms(True)
    try:
        for each in SCATTERS:
            assert_matches_interpreter(compile_kernels, each)
        texts = {each.name: variants_of(each)[0].source.text for each in SCATTERS}
    finally:
        torch.use_deterministic_algorithms(False)
    assert "atomic" not in texts["scatter_add_f32"] and "atomic_add" in texts["scatter_add_i64"]
    assert "in range(0, 30, 1)" in texts["scatter_last_wins"]
    assert "atomic_add" in variants_of(BY_NAME["scatter_add_f32"])[0].source.text


@pytest.mark.parametrize("combine", ["minimum", "maximum"])
def test_an_atomic_extreme_keeps_a_nan_of_either_sign(combine):
    nans = torch.tensor([torch.nan, -torch.nan, 0.0, 0.0])
    body = f'scatter(p1[i0], load(f32, p0[2*i0 + j0]), combine="{combine}")'
    values = torch.tensor([1, -1, 1, -1, torch.nan, -1, -torch.nan, 1])
    assert_matches_interpreter(
        compile_kernels, case("nans", "outer(i0=4), inner(j0=2)", body, p0=values, p1=nans)
    )


def test_a_long_softmax_reads_its_row_twice_and_keeps_infinities():
    rows = torch.randn(5, 3000, generator=torch.Generator().manual_seed(0)) * 20
    rows[0, :2500] = rows[1] = -torch.inf
    rows[2, 9] = rows[3, 5] = rows[3, 133] = torch.inf
    body = SOFTMAX.format("n0*i0 + j0") + '    store(p2[i0], reduce(e, "add"))'
    long = case("online", "outer(i0=5), inner(j0=n0)", body, *sizes((8,), (3000,), (0,)), p0=rows)
    assert variants_of(long)[1].source.text.count("tl.load") == 2
    assert_matches_interpreter(compile_kernels, long)


@seeded(60)
@given(random_cases())
def test_random_kernels(case):
    assert_matches_interpreter(compile_kernels, case)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(CompileError, match="Set TRITON_INTERPRET=1"):
        compile_kernels([BY_NAME["tail"].request()], Options())
