import math

import torch

from tests.lowering.elements import assert_each_matches_eager


def test_masked_rows_and_gradients():
    x = torch.randn(4, 21) * 50
    x[0], x[1, ::2] = -math.inf, -math.inf
    functions = [
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(0),
        lambda x: torch.ops.aten._safe_softmax(x, 1),
    ]
    assert_each_matches_eager(functions, x.requires_grad_())
