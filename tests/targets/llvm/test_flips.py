"""Transposed loads that run backwards."""

import pytest
import torch

from firesteel.targets.llvm import function
from tests import support
from tests.lowering.tracing import assert_all_match_eager


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.float64])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_flipped_transpose_is_turned_in_tiles(dtype, dynamic, monkeypatch):
    def added(x, y):
        return (x.t() + y.t().flip(0)).contiguous()

    torch.manual_seed(0)
    strategies = support.recorded_results(monkeypatch, function, "Strategy")
    sizes = [(71, 133), (3, 2), (40, 17)] if dynamic else [(71, 133)]
    calls = [tuple(torch.randint(-50, 50, pair).to(dtype) for _ in range(2)) for pair in sizes]
    assert_all_match_eager(added, calls, dynamic, atol=0, rtol=0)
    assert len(strategies[0].transposition.loads) == 2
