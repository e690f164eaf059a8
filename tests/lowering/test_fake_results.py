"""Results that torch traces otherwise than eager makes them."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from tests.support import assert_all_match_eager, assert_matches_eager, compiled


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(
    ("unique", "op"),
    [(torch.unique, "unique_dim"), (torch.unique_consecutive, "unique_consecutive")],
)
def test_unique_along_a_dim(unique, op, dim):
    def function(x):
        values, inverse, counts = unique(x, return_inverse=True, return_counts=True, dim=dim)
        return values, values.dim(), inverse, counts * 2, values + 1, x.flatten()[inverse]

    generator = torch.Generator().manual_seed(0)
    x = torch.randint(3, (3, 2, 4), generator=generator).float()
    calls = [(x.repeat_interleave(2, dim),), (torch.cat([x, x + 1], dim),)]
    assert_all_match_eager(function, calls, fallbacks={f"aten.{op}.default"})


@pytest.mark.parametrize(
    "prepare",
    [
        F.relu,
        lambda x: x * 2 + 1,
        lambda x: x.masked_fill(x > 1, 0),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.interpolate(x, size=(10, 12)),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_of_one_channel_has_eagers_layout(prepare, dynamic):
    def function(x, weight):
        return F.conv2d(prepare(x.permute(0, 3, 1, 2)), weight)

    x, weight = torch.randn(2, 5, 6, 1), torch.randn(4, 1, 3, 3, requires_grad=True)
    assert_matches_eager(function, x, weight, dynamic=dynamic, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_margin_loss_of_padded_labels(reduction):
    def losses(x, target):
        pairs = (x, target), (x[0], target[0])
        return [F.multilabel_margin_loss(*pair, reduction=reduction) for pair in pairs]

    x, target = torch.randn(2, 4, requires_grad=True), torch.tensor([[3, 0, -1, 1], [2, -1, 0, 0]])
    ops = {f"aten.multilabel_margin_loss_{half}.default" for half in ("forward", "backward")}
    assert_matches_eager(losses, x, target, dynamic=True, fallbacks=ops)


def test_a_dropout_that_drops_nothing_returns_its_input():
    def function(x):
        F.dropout(x, training=False).add_(1)
        return F.dropout(x, 0.0)

    assert_matches_eager(function, torch.ones(3))


def test_torch_is_left_as_it_was():
    before = FakeTensorMode.dispatch
    compiled(torch.sin)(torch.ones(2))
    assert FakeTensorMode.dispatch is before
