"""Seeded inputs."""

import torch


def floats(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def leaf(*shape, seed=0):
    return floats(*shape, seed=seed).requires_grad_()


def transposed(*shape, seed=0):
    """Of this shape, with its dims in the opposite order in memory."""
    return floats(*reversed(shape), seed=seed).permute(*reversed(range(len(shape))))


def integers(low, high, *shape, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))
