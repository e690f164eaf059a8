"""Models that an earlier firesteel pickled still load and run.

Each file in `pickles/` is named after the commit that wrote it, with torch 2.11, as

    layers = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(3)]
    model = firesteel.compile(nn.Sequential(*layers), dynamic=False, options={"eager_random": True})
    torch.save(model, path)
"""

from pathlib import Path

import torch

import firesteel
from firesteel.regions.model import original_of


def test_a_model_pickled_at_72e471c_is_compiled_when_called():
    model = torch.load(Path(__file__).with_name("pickles") / "72e471c.pt", weights_only=False)
    x = torch.linspace(-2, 2, 32).reshape(8, 4)
    want = original_of(model)(x)
    assert want.any() and firesteel.stats().graphs == 0
    torch.testing.assert_close(model(x), want)
    assert firesteel.stats().kernels > 0
