"""Stacks of small layers, and the checks that every test of reuse makes."""

import torch
import torch.nn.functional as F

import firesteel
from tests.support import assert_same, compiled, observed

WIDTH = 4


def layer(x, weight):
    return (x + F.linear(F.linear(x, weight).tanh() * x, weight) * 0.5).sin()


def stack(step=layer):
    def model(x, weights):
        for weight in weights:
            x = step(x, weight)
        return x

    return model


def inputs(depth=4, grad=False, rows=3, width=WIDTH):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, width, generator=generator)
    weights = [torch.randn(width, width, generator=generator) / width for _ in range(depth)]
    return x.requires_grad_(grad), [weight.requires_grad_(grad) for weight in weights]


def seeded(fn, args):
    torch.manual_seed(0)
    return observed(fn, args)


def counts(model, *calls, dynamic=False, tolerance=None, **options):
    """`(blocks, unique_blocks)`, after checking each tuple of arguments against eager."""
    torch.compiler.reset()
    firesteel.reset()
    ours = compiled(model, dynamic, **options)
    for args in calls:
        got, want = seeded(ours, args), seeded(model, args)
        assert_same(got, want, **(tolerance or {}))
        for ours_value, value in zip(got, want):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                assert torch.equal(ours_value[value == 0].signbit(), value[value == 0].signbit())
    stats = firesteel.stats()
    return stats.blocks, stats.unique_blocks
