"""Numbers that change between calls or layers, and that a guard fixes for one trace."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import firesteel
from tests.blocks.layers import WIDTH, inputs, layer


def normed(x, number):
    return F.layer_norm(x, (WIDTH,), eps=number / 4) * number


def attended(x, number):
    return F.scaled_dot_product_attention(x[None], x[None], x[None], scale=1 / number) * number


def checkpointed(x, number):
    return checkpoint(normed, x, number, use_reentrant=False)


def rolled(x, number):
    return x.roll(number.item() * 2 - 1, 1) * number


@pytest.mark.parametrize(
    ("function", "make"),
    [(normed, float), (attended, float), (checkpointed, float), (rolled, torch.tensor)],
)
def test_a_setting_follows_its_number_from_call_to_call_and_from_the_disk(function, make):
    x, _ = inputs()
    for numbers in [(2, 4), (3,)]:
        torch.compiler.reset()
        compiled = torch.compile(function, backend="firesteel", dynamic=True, fullgraph=True)
        for number in map(make, numbers):
            torch.testing.assert_close(compiled(x, number), function(x, number))


@pytest.mark.parametrize("grad", [False, True])
def test_only_layers_with_the_same_setting_share_code(grad):
    def model(x, weights, numbers):
        for weight, number in zip(weights, numbers):
            x = normed(layer(x, weight), number)
        return x

    compiled = torch.compile(model, backend="firesteel", dynamic=True, fullgraph=True)
    args = (*inputs(4, grad), [float(text) for text in "2323"])
    torch.testing.assert_close(compiled(*args), model(*args))
    assert firesteel.stats().unique_blocks < firesteel.stats().blocks
