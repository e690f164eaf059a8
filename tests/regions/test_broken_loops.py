"""After a graph break in the loop, each layer is a frame. Those with a cache still share one."""

import pytest
import torch
import transformers
from torch import nn

import firesteel


class Slot:
    def __init__(self):
        self.total, self.calls = torch.zeros(4), []


class Layer(nn.Module):
    def __init__(self, number, extra):
        super().__init__()
        self.linear, self.number, self.extra = nn.Linear(4, 4), number, extra

    def forward(self, x, slots):
        slot = slots[self.number]
        slot.total = slot.total + self.linear(x).tanh()
        return slot.total + self.extra(self, slots)


class Model(nn.Module):
    def __init__(self, numbers, extra):
        super().__init__()
        self.layers = nn.ModuleList(Layer(number, extra) for number in numbers)

    def forward(self, x, slots):
        for layer in self.layers:
            x = layer(x, slots)
            torch._dynamo.graph_break()
        return x


def frames_for(numbers, extra):
    """Checks two calls against eager."""
    torch.compiler.reset()
    firesteel.reset()
    model = Model(numbers, extra).requires_grad_(False)
    compiled = firesteel.compile(model)
    ours, theirs = ([Slot() for _ in range(6)] for _ in range(2))
    for x in map(torch.clone, torch.randn(2, 4)):
        torch.testing.assert_close(compiled(x, ours), model(x, theirs))
        torch.testing.assert_close([x.total for x in ours], [x.total for x in theirs])
    return firesteel.stats().frames_traced, firesteel.stats().frames_loaded


def test_the_frames_do_not_grow_with_depth_and_are_stored():
    def nothing(layer, slots):
        return 0

    traced, _ = frames_for(range(3), nothing)
    assert frames_for(range(3), nothing)[1] >= 2
    assert sum(frames_for([0, 1, 2, 3, 4, 5, -1, 0], nothing)) <= traced


def rotate(layer, slots):
    slots.append(slots.pop(0))
    return 0


@pytest.mark.parametrize(
    "extra",
    [
        lambda layer, slots: layer.number,
        lambda layer, slots: slots[0].total,
        lambda layer, slots: slots[1].total,
        lambda layer, slots: slots[layer.number - 1].total,
        lambda layer, slots: sum(slot.total for slot in slots),
        lambda layer, slots: slots[layer.number] is slots[3],
        rotate,
    ],
)
def test_other_uses_of_the_number_or_the_list(extra):
    assert frames_for([0, 1, 2, 3, 0, 1], extra)[0] >= 2


def test_a_number_out_of_range_raises_eagers_error():
    with pytest.raises(IndexError):
        frames_for([0, 1, 2, 6], lambda layer, slots: 0)


@pytest.mark.slow
@torch.no_grad()
def test_decoding_with_a_hugging_face_cache():
    config = transformers.LlamaConfig(
        vocab_size=9,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=9,
    )
    model = transformers.LlamaModel(config)

    def step(x, angles, cache):
        for layer in model.layers:
            x = layer(x, position_embeddings=angles, past_key_values=cache)
            torch._dynamo.graph_break()
        return x

    compiled = torch.compile(step, backend="firesteel")
    ours, theirs = (transformers.DynamicCache(config=config) for _ in range(2))
    for position in range(4):
        x = torch.randn(1, 1, 32)
        angles = model.rotary_emb(x, torch.tensor([[position]]))
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            torch.testing.assert_close(compiled(x, angles, ours), step(x, angles, theirs))
    torch.testing.assert_close([x.keys for x in ours.layers], [x.keys for x in theirs.layers])
    # Two for an empty cache, one for its first length, and one for all others.
    assert firesteel.stats().graphs == 4
