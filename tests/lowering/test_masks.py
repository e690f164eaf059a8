"""Indexing by a boolean mask, and its gradients."""

import pytest
import torch

from tests.support import assert_all_match_eager, assert_raises_like_eager


def calls(*mask_shape, trains=True, dtype=torch.float32):
    """Masks that pick some, none, one and all."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 4, 5, generator=generator).to(dtype).requires_grad_(trains)
    numbers = torch.randperm(torch.Size(mask_shape).numel(), generator=generator).view(mask_shape)
    return [(x, numbers < count) for count in (numbers.numel() // 2, 0, 1, 99)]


def rows_then_columns(x, mask):
    return (x * 2).transpose(0, 2)[:, mask].sin() + x.transpose(0, 2)[:, mask]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, mask: x.exp()[mask] * x[mask], (3, 4)),
        (rows_then_columns, (4, 3)),
        (lambda x, mask: x.cos().masked_select(mask) + 1, (4, 1)),
    ],
)
def test_picking_is_one_kernel_behind_one_search(function, shape):
    stats = assert_all_match_eager(function, calls(*shape, trains=False))
    assert stats.library_ops == {"aten.nonzero.default": 1}
    assert stats.kernels == (2 if shape == (4, 1) else 1)
    assert_all_match_eager(function, calls(*shape))


def masked_loss(x, mask):
    return (x[mask].log() - x.sin()[mask]).square().mean(), x.masked_select(mask).sum(0, True)


def updated(x, mask):
    y = x.transpose(0, 1).contiguous().transpose(0, 1).cos()
    y[mask] += x[mask].exp() * 2
    return y


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [masked_loss, updated])
def test_what_is_only_summed_or_put_back_needs_no_search(function, dynamic):
    # What is not picked is NaN, and must reach neither the result nor a gradient.
    given = [(x.abs().where(m, torch.nan).detach().requires_grad_(), m) for x, m in calls(3, 4, 5)]
    assert not assert_all_match_eager(function, given, dynamic=dynamic).library_ops


def test_integers_that_are_not_picked_raise_nothing():
    def function(x):
        mask = x != 0
        return (12 // x[mask]).sum(), x[mask].sum()

    assert_all_match_eager(function, [(torch.tensor([3, 0, -5]),)])


def assigned(x, mask, values):
    y = x * 2
    y[:, mask] = values
    return y.sin()


@pytest.mark.parametrize("shape", [(3, 2, 5), (2, 1), (5,), (3, 1, 1)])
def test_values_go_to_the_picked_places(shape):
    (x, mask), *_ = calls(4)
    values = torch.rand(shape, generator=torch.Generator().manual_seed(1)).requires_grad_()
    assert_all_match_eager(assigned, [(x, mask, values), (x, ~mask, values)])


@pytest.mark.parametrize("count", [0, 3])
def test_too_many_or_too_few_values_raise(count):
    x, values, numbers = torch.ones(3, 4), torch.ones(3, 2), torch.arange(4)
    assert_raises_like_eager(assigned, (x, numbers < 2, values), (x, numbers < count, values))


def test_on_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def function(x, mask):
        return x.index_put((mask,), x[mask].flip(0), accumulate=True)

    assert_all_match_eager(function, calls(3, 4, trains=False), options={"target": "triton"})
