"""What the tests of saved models share."""

import torch
from torch import nn

import firesteel
from firesteel._compat.machine import instruction_set


def saved(model, path, *args, kwargs=None, shapes=None, **options):
    """Saves for this machine alone, which halves the time, and loads."""
    options = {"instruction_sets": [instruction_set()], **options}
    firesteel.save(model, path, args, kwargs, dynamic_shapes=shapes, options=options)
    return firesteel.load(path)


def assert_alike(loaded, model, /, *args, **kwargs):
    got = loaded(*args, **kwargs)
    with torch.no_grad():
        torch.testing.assert_close(got, model(*args, **kwargs), rtol=1e-4, atol=1e-4)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).relu()


def stack(depth=3, width=16):
    return nn.Sequential(*[Layer(width) for _ in range(depth)])
