from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.elements import assert_each_matches_eager
from tests.lowering.tracing import assert_matches_eager, assert_raises_like_eager


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_values_and_gradients(reduction):
    weight = torch.rand(5)
    losses = [
        F.mse_loss,
        partial(F.smooth_l1_loss, beta=0.25),
        partial(F.huber_loss, delta=0.25),
        F.soft_margin_loss,
        partial(F.binary_cross_entropy, weight=weight),
        partial(F.binary_cross_entropy_with_logits, weight=weight, pos_weight=weight + 1),
    ]
    x, target = torch.rand(3, 5), torch.rand(3, 5)
    x[0, :2] = torch.tensor([0, 1])
    losses = [partial(loss, reduction=reduction) for loss in losses]
    assert_each_matches_eager(losses, x.requires_grad_(), target)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_mean_counts_broadcast_elements():
    x, target = torch.rand(3, 1, requires_grad=True), torch.rand(5, requires_grad=True)
    assert_matches_eager(
        lambda a, b: F.mse_loss(a, b) + F.huber_loss(a, b), x, target, dynamic=True
    )


def test_a_probability_above_one_raises():
    x = torch.rand(4)
    assert_raises_like_eager(lambda a, b: F.binary_cross_entropy(a, b), (x, x), (x + 1, x))
