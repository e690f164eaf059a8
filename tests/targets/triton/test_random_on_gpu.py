"""Random kernels on a real GPU. They are apart, so that the rest runs without Hypothesis."""

import pytest
from hypothesis import given

from tests.ir.random_kernels import random_cases, seeded
from tests.targets.triton.test_on_gpu import check


@pytest.mark.gpu
@seeded(100)
@given(random_cases())
def test_random_kernels(case):
    check(case)
