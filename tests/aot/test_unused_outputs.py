"""Weights that only an unused output depends on get `None`, and the others get no NaN from it."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import firesteel


@torch.library.custom_op("unused_outputs::scale", mutates_args=())
def scale(x: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    return x * by


scale.register_fake(lambda x, by: torch.empty_like(x))
scale.register_autograd(lambda ctx, gradient: (gradient * 2, None))


class AddsLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * 2, b * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2, second * 3


class Heads(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.trunk, self.head, self.aside = (nn.Linear(8, 8) for _ in range(3))
        self.body = body

    def forward(self, x):
        return self.body(self, self.trunk(x).tanh())


def two_heads(model, x):
    return model.head(x), x.argmax(), model.aside(x)


def infinite_slope(model, x):
    return model.head(x), (model.aside(x) * 0).sqrt()


def views(model, x):
    both = (model.aside(x) * 0).sqrt()
    return model.head(x), both[0], both[1], x.detach()


def lent_across_a_break(model, x):
    like = (model.aside(torch.ones(4, 8)) * 0).sqrt()
    torch._dynamo.graph_break()
    return (model.head(x).type_as(like).view_as(like),)


def injected_loss(model, x):
    loss = model.aside(x).square().mean()
    return AddsLoss.apply(model.head(x), loss), loss


def one_function(model, x):
    return Pair.apply(model.head(x), model.aside(x))


def assert_same_gradients(model, reference):
    expected = {name: x.grad for name, x in reference.named_parameters()}
    torch.testing.assert_close({name: x.grad for name, x in model.named_parameters()}, expected)


@pytest.mark.parametrize(
    "body", [two_heads, infinite_slope, views, lent_across_a_break, injected_loss, one_function]
)
def test_only_the_first_output_is_used(body):
    reference, x = Heads(body), torch.randn(4, 8)
    model = copy.deepcopy(reference)
    reference(x)[0].sum().backward()
    for is_stored in (False, True):
        torch.compiler.reset()
        firesteel.reset()
        model.zero_grad()
        torch.compile(model, backend="firesteel")(x)[0].sum().backward()
        assert_same_gradients(model, reference)
        if is_stored and body not in (injected_loss, one_function):
            assert not firesteel.stats().cache_misses


def test_each_backward_has_its_own_outputs():
    reference, x = Heads(two_heads), torch.randn(4, 8)
    model = copy.deepcopy(reference)
    for weight in (*model.parameters(), *reference.parameters()):
        weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    results = firesteel.compile(model, dynamic=True)(x), reference(x)
    for used in ([0], [0, 2], [2]):
        for module, outputs in zip((model, reference), results):
            module.zero_grad()
            sum(outputs[at].sum() for at in used).backward(retain_graph=True)
        assert_same_gradients(model, reference)


def test_hooks_behind_an_unused_output_are_not_called():
    seen = []
    used, unused = (torch.ones(3, requires_grad=True) for _ in range(2))
    hidden = unused.exp()
    for tensor in (unused, hidden):
        tensor.register_hook(seen.append)
    first, _ = torch.compile(lambda a, b: (a.sin(), b.sin()), backend="firesteel")(used, hidden)
    first.sum().backward()
    assert unused.grad is None and not seen


def test_an_unused_output_beside_a_subclass():
    pair = TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_()
    used, unused = (torch.ones(3, requires_grad=True) for _ in range(2))
    compiled = torch.compile(lambda *xs: [x * 2 for x in xs], backend="firesteel")
    first, _, last = compiled(pair, unused, used)
    torch.autograd.backward([first, last], [pair.detach(), used.detach()])
    assert unused.grad is None and pair.grad.b.tolist() == used.grad.tolist() == [2] * 3


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.aside = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, pair):
        x = self.down(self.up(scale(*pair)).tanh())
        return x, (self.aside(x) * 0).sqrt() + 1


@pytest.mark.parametrize("finder", ["blocks", "regions"])
def test_a_custom_backward_returns_none_across_a_cut(finder):
    reference = nn.Sequential(*[Scaled() for _ in range(4)])
    model, pair = copy.deepcopy(reference), (torch.randn(4, 8), torch.randn(4, 8))
    if finder == "blocks":
        compiled = torch.compile(model, backend="firesteel", fullgraph=True)
    else:
        compiled = firesteel.compile(model, fullgraph=True)
    for call in (compiled, reference):
        call(pair)[0].sum().backward()
    assert_same_gradients(model, reference)


def test_a_reentrant_checkpoint_behind_an_unused_output_is_not_run():
    def both(a, b):
        return a.sin(), b.cos()

    ours = torch.compile(both, backend="firesteel")
    used, unused = nn.Linear(2, 2), nn.Linear(2, 2)
    x = torch.ones(2, requires_grad=True)
    hidden = checkpoint(unused, x, use_reentrant=True)
    main, auxiliary = ours(used(x), hidden)
    main.sum().backward(retain_graph=True)
    assert used.weight.grad is not None and unused.weight.grad is None
    auxiliary.sum().backward()
    (wanted,) = torch.autograd.grad(unused(x).cos().sum(), unused.weight)
    torch.testing.assert_close(unused.weight.grad, wanted)
