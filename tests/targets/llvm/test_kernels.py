from hypothesis import given

from firesteel.targets.llvm import compile_kernels
from tests.ir.kernels import CASES, OP_CASES, assert_matches_interpreter, each_of
from tests.ir.random_kernels import random_cases, seeded

# torch's vector `fmod` gives NaN when the quotient overflows, so these have a test of their own.
FLOAT_REMAINDERS = ("rem_f32", "rem_f64")


@each_of([case for case in CASES + OP_CASES if case.name not in FLOAT_REMAINDERS])
def test_kernel_matches_the_interpreter(case):
    assert_matches_interpreter(compile_kernels, case, misalign=1)


@seeded(120)
@given(random_cases())
def test_random_kernel_matches_the_interpreter(case):
    assert_matches_interpreter(compile_kernels, case)
