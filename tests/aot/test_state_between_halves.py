"""Backward sees the values, the random numbers and the precision that it does in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import compiled

CHANGED_AFTERWARDS = {
    "scale": lambda x, c: (x * c.rsqrt()).tanh(),
    "shift": lambda x, c: (x + c).sin(),
    "mask": lambda x, c: x.masked_fill(c > 0.5, 0) * 2,
    "slice": lambda x, c: (x[:, :2] + c[1::3]).sin(),
    "expanded": lambda x, c: (x + c.expand(4, 6)).sin(),
    "cast": lambda x, c: x.double() * c.double(),
}


@pytest.mark.parametrize("name", CHANGED_AFTERWARDS)
def test_inputs_that_eager_does_not_save_may_change(name):
    def gradient(function, counted):
        torch.manual_seed(0)
        x, c = torch.randn(4, 6, requires_grad=True), torch.nn.Parameter(torch.rand(6), False)
        out = function(x, c)
        with torch.no_grad():
            for tensor in (x, c):
                (tensor if counted else tensor.data).add_(1)
        return torch.autograd.grad(out.sum(), x)

    function = CHANGED_AFTERWARDS[name]
    ours = compiled(function)
    for counted in (True, False):
        torch.testing.assert_close(gradient(ours, counted), gradient(function, counted))


def test_an_output_that_eager_does_not_save_may_change():
    def function(x, w):
        y = x @ w
        return y, (y + 1).sin()

    def gradient(function):
        w = torch.eye(3, requires_grad=True)
        y, z = function(torch.ones(2, 3), w)
        return torch.autograd.grad((y.mul_(2) + z).sum(), w)

    torch.testing.assert_close(gradient(compiled(function)), gradient(function))


def test_what_eager_saves_is_neither_copied_nor_free_to_change():
    x, c = torch.ones(3, requires_grad=True), torch.ones(3)
    out = compiled(lambda x, c: x * c)(x, c)
    assert [saved.data_ptr() for saved in out.grad_fn.saved_tensors] == [c.data_ptr()]
    c.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@torch.library.custom_op("halves::noise", mutates_args=())
def untagged_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


untagged_noise.register_fake(torch.empty_like)
NOISES = {
    "dropout": lambda y: F.dropout(torch.ones_like(y)),
    "bernoulli": lambda y: torch.bernoulli(y.sigmoid()),
    "normal": lambda y: torch.empty_like(y).normal_(),
    "custom": untagged_noise,
}


@pytest.mark.parametrize("budget", [0.0, 0.2])
def test_backward_draws_nothing_anew_under_a_memory_budget(budget):
    def function(x, w):
        y = x @ w
        noises = [draw(y.detach()) + 1 for draw in NOISES.values()]
        return sum(y.sin() * noise for noise in noises), [noise * 1 for noise in noises]

    x, w = torch.randn(16, 2), torch.randn(2, 32, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out, noises = compiled(function)(x, w)
    want = ((x @ w).sin() * sum(noises)).sum()
    got, want = (torch.autograd.grad(loss, w) for loss in (out.sum(), want))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.rand_like(x))
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] + torch.rand(gradient.shape)


def discarding(x):
    torch.rand(3), F.dropout(x), torch.empty_like(x).exponential_(), torch.randperm(5)
    return F.dropout(x.sin())


@pytest.mark.parametrize(
    ("function", "training"),
    [
        (discarding, False),
        (discarding, True),
        (lambda x: checkpoint(discarding, x, use_reentrant=False), True),
        (lambda x: NoisyGradient.apply(x) + torch.rand(4), True),
    ],
    ids=["inference", "training", "checkpointed", "for_backward"],
)
def test_eager_random_makes_each_draw_where_eager_does(function, training):
    def observe(function):
        torch.manual_seed(0)
        x = torch.ones(4, requires_grad=training)
        out, between = function(x), torch.rand(2)
        return out, between, training and torch.autograd.grad(out.sum(), x), torch.rand(2)

    torch.testing.assert_close(observe(compiled(function, eager_random=True)), observe(function))


def island(x, w):
    with torch.autocast("cpu", enabled=False):
        return x.float() @ w


@pytest.mark.parametrize(
    "head", [island, lambda x, w: checkpoint(island, x, w, use_reentrant=False)]
)
def test_a_float32_island_has_a_float32_backward(head):
    def function(x, w):
        return head(x @ x, w)

    def gradient(function):
        w = torch.ones(4, 2, requires_grad=True)
        with torch.autocast("cpu", torch.float16):
            out = function(torch.full((4, 4), 2.0), w)
        return torch.autograd.grad(out.sum() * 8191, w)

    torch.testing.assert_close(gradient(compiled(function)), gradient(function))
