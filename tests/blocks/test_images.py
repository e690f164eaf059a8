"""Images cross cuts channels-last between convolutions, and only where nobody can tell."""

import copy

import pytest
import torch
from torch import nn

import firesteel
from firesteel import driver
from firesteel.blocks import images
from tests.regions.support import Stack, assert_same_step


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += x
        return y.relu_()


def pooled(model, x):
    x = model.stem(x)
    for layer in model.layers:
        x = layer(x)
    return x.mean((2, 3))


def by_hash(model, x):
    x = model.stem(x)
    for layer in model.layers:
        x = (layer.second(layer.first(x).relu()) + x).relu()
    return x.mean((2, 3))


def returned(model, x):
    kept = [model.stem(x)]
    for layer in model.layers:
        kept.append(layer(kept[-1]))
    return [image[1:] for image in kept]


def updated(model, x):
    x = model.stem(x)
    corner = x[0]
    for layer in model.layers:
        y = layer(x)
        corner.add_(1)
        x = x + y
    return x.view(-1)


@pytest.fixture
def channel_strides(monkeypatch):
    """The stride of the channels of each image that crosses a cut."""
    found, link = [], driver._link

    def noting(*args):
        compiled = link(*args)
        found.extend(sizes.items[1] for use in compiled.call.uses for _, sizes in use.strides)
        return compiled

    monkeypatch.setattr(driver, "_link", noting)
    return found


def network(loop):
    torch.manual_seed(0)
    model = Stack([Residual() for _ in range(4)], loop)
    model.stem = nn.Conv2d(2, 4, 1)
    return model


@pytest.mark.parametrize(
    "loop, turns", [(pooled, True), (by_hash, True), (returned, False), (updated, None)]
)
@torch.no_grad()
def test_inference(loop, turns, channel_strides):
    model, x = network(loop), torch.randn(2, 2, 5, 6)
    torch.testing.assert_close(firesteel.compile(model)(x), model(x), check_stride=True)
    if turns is not None:
        assert set(channel_strides) == {1 if turns else 30}


@torch.no_grad()
def test_dynamic_sizes(channel_strides):
    model = network(pooled)
    compiled = firesteel.compile(model, dynamic=True)
    for shape in [(3, 2, 5, 6), (7, 2, 8, 9)]:
        torch.testing.assert_close(compiled(x := torch.randn(shape)), model(x))
    assert set(channel_strides) == {1} and firesteel.stats().graphs == 1


def test_gradients_cross_the_same_way(channel_strides, monkeypatch):
    """As on a GPU, where training gains from it."""
    monkeypatch.setattr(images, "_is_worth_turning", lambda x: x.dim() == 4)
    model = network(pooled)
    assert_same_step(firesteel.compile(copy.deepcopy(model)), model, torch.randn(2, 2, 5, 6))
    assert set(channel_strides) == {1}
