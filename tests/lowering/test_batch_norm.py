import pytest
import torch
import torch.nn.functional as F

from tests.lowering.elements import trainable
from tests.lowering.tracing import assert_matches_eager

aten = torch.ops.aten


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_instance_norm_keep_running_statistics(training):
    def norms(x, weight, bias, *running):
        batch = F.batch_norm(x, *running[:2], weight, bias, training)
        return batch, F.instance_norm(x, *running[2:], weight, bias, training)

    running = [torch.rand(4) + 0.5 for _ in range(4)]
    assert_matches_eager(norms, *trainable((3, 4, 5), 4, 4), *running, rtol=1e-4, atol=1e-4)


def test_the_batch_norms_that_return_a_reserve():
    def norms(x, weight, bias, mean, variance):
        frozen = aten._batch_norm_no_update(x, weight, bias, mean * 2, variance * 2, 0.1, 1e-5)
        return frozen[0], aten._batch_norm_with_update(x, weight, bias, mean, variance, 0.1, 1e-5)[
            0
        ]

    tensors = *trainable((3, 4, 5), 4, 4), torch.rand(4), torch.rand(4) + 0.5
    assert_matches_eager(norms, *tensors, rtol=1e-4, atol=1e-4)
