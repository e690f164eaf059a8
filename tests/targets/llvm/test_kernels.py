"""The CPU target against the interpreter."""

import dataclasses
import functools

import numpy
import pytest
import torch
from hypothesis import given

from firesteel.context.options import Options
from firesteel.targets.llvm import compile_kernels, library, strategy
from firesteel.targets.llvm.isa import CPUS, host
from tests.ir.kernels import BY_NAME, CASES, OP_CASES, assert_matches_interpreter, each_of
from tests.ir.random_kernels import random_cases, seeded
from tests.targets.llvm.cases import TUNED_CASES

pytestmark = pytest.mark.usefixtures("guard_pages")
as_if_large = pytest.mark.usefixtures("as_if_large")
on_x86 = pytest.mark.skipif(host().is_arm, reason="runs x86 code")

# torch's vector `fmod` gives NaN when the quotient overflows, so these have a test of their own.
FLOAT_REMAINDERS = ["rem_f32", "rem_f64"]
OPS = [case for case in OP_CASES if case.name not in FLOAT_REMAINDERS]


@each_of(OPS)
def test_op_on_edge_values(case):
    assert_matches_interpreter(compile_kernels, case)


@as_if_large
@each_of(CASES + TUNED_CASES)
def test_kernel_with_a_fault_after_each_buffer(case):
    assert_matches_interpreter(compile_kernels, case)


@each_of(CASES + TUNED_CASES)
def test_kernel_with_a_fault_before_each_buffer(case):
    assert_matches_interpreter(compile_kernels, case, misalign=1)


@pytest.mark.parametrize("name", FLOAT_REMAINDERS)
def test_float_remainder_is_exact(name):
    (a, b, result), _ = BY_NAME[name].arguments({})
    compile_kernels([BY_NAME[name].request()], Options())[0].kernel.load()(a, b, result)
    with numpy.errstate(invalid="ignore"):
        expected = torch.from_numpy(numpy.fmod(a.numpy(), b.numpy()))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@as_if_large
@seeded(120)
@given(random_cases())
def test_random_kernel(case):
    assert_matches_interpreter(compile_kernels, case)


@as_if_large
@seeded(50)
@given(random_cases().filter(lambda case: case.kernel.outer and case.kernel.inner))
def test_random_kernel_in_column_tiles(monkeypatch, case):
    def in_column_mode(self):
        return self.vector in self.kernel.outer

    monkeypatch.setattr(strategy.Strategy, "tiles_columns", in_column_mode)
    assert_matches_interpreter(compile_kernels, case)


@on_x86
@as_if_large
@each_of(TUNED_CASES)
def test_kernel_with_the_lanes_of_avx512(case, monkeypatch):
    """LLVM splits the wide vectors into those that the host has."""
    monkeypatch.setattr(library, "address_of", lambda name: None)
    wide = dataclasses.replace(host(), lanes=16, registers=32)
    assert_matches_interpreter(functools.partial(compile_kernels, cpu=wide), case)


@on_x86
@each_of(TUNED_CASES + [case for case in CASES + OPS if case.name.endswith(("f32", "f16"))])
def test_kernel_for_the_oldest_x86(case):
    assert_matches_interpreter(functools.partial(compile_kernels, cpu=CPUS["sse2"]), case)
