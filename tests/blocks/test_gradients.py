"""A value that crosses a cut and gets no gradient leaves `None` behind it, with either finder."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from tests.regions.support import WIDTH, Stack, assert_same_step, rows


class ShapedLike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, like):
        return x.view_as(like) * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


LOANS = {
    "type_as": lambda x, like: x.type_as(like),
    "expand_as": lambda x, like: x[:1].expand_as(like) + x,
    "zeros_like": lambda x, like: x + torch.zeros_like(like),
    "updated later": lambda x, like: (x * 1).view_as(like).relu_(),
    "checkpoint": functools.partial(checkpoint, lambda x, y: x.view_as(y) * 1, use_reentrant=False),
    "function": lambda x, like: ShapedLike.apply(x, like),
    "used": lambda x, like: x + like.square(),
}


class Lender(nn.Module):
    def __init__(self, loan, offset):
        super().__init__()
        self.up, self.down, self.aside = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.loan, self.offset = loan, offset

    def forward(self, x, like):
        x = self.loan(self.down(self.up(x).tanh()), like)
        # Without an offset, the derivative is infinite.
        return x, (self.aside(x).square() * self.offset + self.offset).sqrt_()


def chain(model, x):
    x, like = x.sin(), (x.cos() * 0 + model.layers[0].offset).sqrt()
    for layer in model.layers:
        x, like = layer(x, like)
    return x


@pytest.mark.parametrize("finder", ["blocks", "regions"])
@pytest.mark.parametrize("loan", LOANS)
def test_a_value_that_only_lends_its_shape_or_dtype(loan, finder):
    model = Stack([Lender(LOANS[loan], float(loan == "used")) for _ in range(4)], chain)
    reference = copy.deepcopy(model)
    if finder == "blocks":
        compiled = model
        model.compile(backend="firesteel", fullgraph=True)
    else:
        compiled = firesteel.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, reference, rows().requires_grad_())
    assert (model.layers[1].aside.weight.grad is None) == (loan != "used")


def test_a_view_that_has_lost_its_history():
    def loop(model, x):
        for layer in model.layers:
            x = layer(x)
            first, _ = x.chunk(2, 1)
            x = first.sum() + x.mul_(2).detach()
        return x

    model = Stack([nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(3)], loop)
    compiled = firesteel.compile(model, fullgraph=True)
    assert_same_step(compiled, copy.deepcopy(model), rows())
