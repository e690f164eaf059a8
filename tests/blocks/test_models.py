"""Hugging Face models, made tiny."""

import copy

import pytest
import torch
import transformers as hf

import firesteel
from tests.support import compiled

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
TOKENS = torch.arange(12).view(2, 6)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_hidden_layers=3)), {"input_ids": TOKENS}


def gpt2():
    config = hf.GPT2Config(n_embd=16, n_layer=3, n_head=2, vocab_size=32, n_positions=8)
    return hf.GPT2Model(config), {"input_ids": TOKENS}


def bert():
    model = hf.BertModel(hf.BertConfig(**SIZES, num_hidden_layers=3))
    return model, {"input_ids": TOKENS, "attention_mask": TOKENS < 10}


def t5():
    config = hf.T5Config(d_model=16, d_ff=32, d_kv=8, num_layers=3, num_heads=2, vocab_size=32)
    config.use_cache = False
    return hf.T5Model(config), {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :4] + 1}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[3, 3])
    return hf.ResNetModel(config), {"pixel_values": torch.randn(2, 3, 32, 32)}


@pytest.mark.parametrize(
    "make, grad, expected",
    [
        (llama, False, (5, 3)),
        (gpt2, True, (5, 3)),
        (bert, False, (5, 3)),
        # The first layer of each stack makes the position bias, or changes the width.
        (t5, False, (7, 5)),
        # The last layer's result is returned, so it alone does not stay channels-last.
        (resnet, False, (7, 6)),
    ],
)
def test_layers_are_found_and_match_eager(make, grad, expected):
    torch.manual_seed(0)
    model, inputs = make()
    twin = copy.deepcopy(model.eval())
    with torch.set_grad_enabled(grad):
        got, want = compiled(model)(**inputs)[0], twin(**inputs)[0]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    if grad:
        tangent = torch.randn_like(want)
        ours = torch.autograd.grad(got, list(model.parameters()), tangent)
        theirs = torch.autograd.grad(want, list(twin.parameters()), tangent)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    assert (firesteel.stats().blocks, firesteel.stats().unique_blocks) == expected
