"""Pretrained models and a Llama match eager, in outputs and in gradients."""

import copy
import os

import pytest
import timm
import torch
import transformers

import firesteel

pytestmark = pytest.mark.slow

TEXT = "It was the best of times, it was the worst of times."


def downloaded(load, name, **settings):
    """Offline, the test is skipped. In CI that would hide it for good, so there it fails."""
    try:
        return load(name, **settings)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {error}")


def language(model, tokens, **settings):
    def run(call, training):
        output = call(input_ids=tokens, labels=tokens if training else None, **settings)
        return output.logits, output.loss

    return model, run


def pretrained_language(auto_class, name, **settings):
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, name)
    model = downloaded(auto_class.from_pretrained, name, **settings)
    return model, tokenizer(TEXT, return_tensors="pt").input_ids


def distilgpt2():
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    auto_class = transformers.AutoModelForCausalLM
    model, tokens = pretrained_language(auto_class, "distilbert/distilgpt2", **no_dropout)
    model.loss_type = "ForCausalLM"  # Without it the loss logs a warning, which breaks the graph.
    return language(model, tokens, use_cache=False)


def bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    auto_class = transformers.AutoModelForMaskedLM
    return language(*pretrained_language(auto_class, "google-bert/bert-base-uncased", **no_dropout))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=172,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=4,
    )
    tokens = torch.randint(100, (2, 13))
    return language(transformers.LlamaForCausalLM(config), tokens, use_cache=False)


def resnet18():
    model = downloaded(timm.create_model, "resnet18.a1_in1k", pretrained=True)
    images, labels = torch.randn(4, 3, 64, 64), torch.randint(1000, (4,))

    def run(call, training):
        logits = call(images)
        return logits, torch.nn.functional.cross_entropy(logits, labels)

    return model, run


def assert_near(got, want, share, floor=0.0):
    """Each tensor is within `share` of its own largest value, or of `floor`."""
    assert got.keys() == want.keys()
    for name, expected in want.items():
        scale = max(expected.abs().max().item(), floor)
        torch.testing.assert_close({name: got[name]}, {name: expected}, rtol=0, atol=share * scale)


@pytest.fixture(params=[distilgpt2, bert, resnet18, llama])
def model_and_run(request):
    torch.manual_seed(0)
    return request.param()


@torch.no_grad()
def test_inference_matches_eager_with_no_fallback(model_and_run):
    model, run = model_and_run
    model.eval()
    logits, _ = run(torch.compile(model, backend="firesteel", fullgraph=True), training=False)
    assert_near({"logits": logits}, {"logits": run(model, training=False)[0]}, 2e-5)
    stats = firesteel.stats()
    assert stats.kernels > 0
    assert stats.fallback_ops == {}


def test_training_matches_eager(model_and_run):
    model, run = model_and_run
    twin = copy.deepcopy(model.train())

    def step(call, owner):
        logits, loss = run(call, training=True)
        loss.backward()
        gradients = {name: parameter.grad for name, parameter in owner.named_parameters()}
        return {"logits": logits, "loss": loss, **dict(owner.named_buffers())}, gradients

    values, gradients = step(torch.compile(model, backend="firesteel", fullgraph=True), model)
    eager_values, eager_gradients = step(twin, twin)
    assert firesteel.stats().kernels > 0
    assert_near(values, eager_values, 1e-4)
    # The gradient of attention's key bias is zero but for rounding, so it has no scale of its own.
    largest = max(gradient.abs().max().item() for gradient in eager_gradients.values())
    assert_near(gradients, eager_gradients, 1e-3, floor=1e-3 * largest)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens(cache):
    model, prompt = pretrained_language(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    settings = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    want = model.generate(prompt, disable_compile=True, **settings)
    assert torch.equal(firesteel.compile(model).generate(prompt, **settings), want)
    assert firesteel.stats().kernels > 0
