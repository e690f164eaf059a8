"""Random kernels on a real GPU. They are apart, so that the rest runs without Hypothesis."""

import pytest
import torch
from hypothesis import given

from tests.ir.random_kernels import random_cases, seeded
from tests.targets.triton.test_on_gpu import check


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@seeded(100)
@given(random_cases())
def test_random_kernels(case):
    check(case)
