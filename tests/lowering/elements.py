"""Operands for the tests of arithmetic ops."""

import math

import torch

from tests.lowering.tracing import assert_matches_eager

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan]
ORDINARY = [0.5, -0.5, 1.0, -1.0, 1.5, 2.5, 3.0, -3.0, 6.0, 0.1, -7.25, 30.0, -100.0, 1e-20]


def floats(dtype=torch.float32, special=True):
    """ATen's vector loops and their scalar tails can disagree on NaN, so there is no tail."""
    values = SPECIAL * special + ORDINARY
    return torch.tensor((values * 64)[:64], dtype=dtype)


def pairs(values, dtype):
    """Every value against every other."""
    row = torch.tensor(values, dtype=dtype)
    return row.repeat_interleave(len(row)), row.repeat(len(row))


def assert_each_matches_eager(functions, *args, **settings):
    """Each function has its own copy of the arguments, and so its own gradients."""
    copies = [[x.detach().clone().requires_grad_(x.requires_grad) for x in args] for _ in functions]

    def each(copies):
        return [function(*given) for function, given in zip(functions, copies)]

    return assert_matches_eager(each, copies, **settings)


def trainable(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]
