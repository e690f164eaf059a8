"""Masks that are constants in the end, as in the short loops and tails of pads and slices."""

import random

import pytest

from firesteel.targets.llvm import compile_kernels
from tests.ir.kernels import assert_matches_interpreter, case

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_strided_loads_that_share_a_mask(dtype):
    choose = random.Random(0)
    for length in range(3, 20):
        ranges = [sorted(choose.sample(range(length + 1), 2)) for _ in range(3)]
        total = f"const({dtype}, 0)"
        for buffer, (start, stop) in enumerate(ranges * 2):
            inside = f"bit_and(le({start}, cast(i32, index(i0))), lt(cast(i32, index(i0)), {stop}))"
            total = f"add({total}, load({dtype}, p{buffer}[2*i0 + i1], {inside}))"
        kernel = case("masks", f"outer(i0={length}, i1=2)", f"store(p6[2*i0 + i1], {total})")
        assert_matches_interpreter(compile_kernels, kernel)
