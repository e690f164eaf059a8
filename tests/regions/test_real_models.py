"""Tiny versions of well-known models."""

import copy
import logging

import pytest
import torch
import transformers
from torch import nn

import firesteel
from tests.regions.support import Block, Graphs, Stack, check, rows

pytestmark = pytest.mark.slow

ATTENTION = "scaled_dot_product_attention"
TOKENS = torch.tensor([[5, 9, 2, 7, 3], [4, 4, 8, 1, 6]])
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
DEPTH = 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=DEPTH, initializer_range=0.5, eos_token_id=None, **SMALL
    )
    return transformers.LlamaForCausalLM(config)


def gpt2(**settings):
    sizes = {"vocab_size": 32, "n_embd": 16, "n_head": 2, "n_layer": DEPTH, "n_positions": 16}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=None, **sizes, **settings)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Without it the loss logs a warning, which breaks the graph.
    return model


def bert():
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=DEPTH, **SMALL)
    return transformers.BertForMaskedLM(config)


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2}
    config = transformers.T5Config(num_layers=DEPTH, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(("build", "traces"), [(gpt2, 1), (bert, 1), (t5, 6)])
def test_a_training_step(build, traces):
    # The first layer of each T5 stack differs, and those of its decoder attend twice.
    graphs = check(build().train(), input_ids=TOKENS, labels=TOKENS, use_cache=False)
    assert graphs.count(ATTENTION) == traces


def test_gradient_checkpointing():
    model = llama().train()
    model.gradient_checkpointing_enable()
    graphs = check(model, input_ids=TOKENS, labels=TOKENS, use_cache=False, backend="aot_eager")
    assert graphs.count(ATTENTION) == graphs.count("tag_activation_checkpoint") == 1


@torch.no_grad()
def test_vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=DEPTH, **SMALL)
    graphs = check(transformers.ViTModel(config).eval(), torch.randn(2, 3, 8, 8))
    assert graphs.count(ATTENTION) == 1


def test_resnet_stages():
    config = transformers.ResNetConfig(
        embedding_size=2, hidden_sizes=[4, 8], depths=[3, 3], layer_type="basic"
    )
    graphs = check(transformers.ResNetModel(config).train(), torch.randn(2, 3, 16, 16))
    # The stem, and in each stage a block with a shortcut and one without.
    assert graphs.count("conv2d") == 1 + 2 * (3 + 2)


@pytest.mark.parametrize("training", [True, False])
def test_transformer_encoder(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, DEPTH).train(training)
    with torch.set_grad_enabled(training):
        graphs = check(model, torch.randn(2, 3, 8, requires_grad=training))
    assert graphs.count("layer_norm") + 2 * graphs.count("_transformer_encoder_layer_fwd") == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_runs_compiled_code(cache, caplog):
    model = llama().eval()
    settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
    expected = copy.deepcopy(model).generate(TOKENS, **settings)
    if cache == "static":
        # Take the path that a GPU takes, where `generate` wants to compile with Inductor.
        settings["compile_config"] = transformers.CompileConfig()
        settings["compile_config"]._compile_all_devices = True
    compiled = firesteel.compile(model, fullgraph=True)
    with caplog.at_level(logging.DEBUG, "firesteel.regions"):
        assert torch.equal(compiled.generate(TOKENS, **settings), expected)
    # The prompt, a step, and for a cache that grows a step of any length.
    traces = 2 if cache == "static" else 3
    messages = [record.message for record in caplog.records if record.name.startswith("firesteel")]
    assert messages == ["Traced LlamaDecoderLayer for the layers like it."] * traces
    assert firesteel.stats().graphs == traces
    assert "_compiled_call" not in vars(model)


@torch.no_grad()
def test_generate_compiles_the_encoder_too():
    model = t5().eval()
    graphs = Graphs()
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    result = firesteel.compile(model, backend=graphs, fullgraph=True).generate(TOKENS, **settings)
    torch.testing.assert_close(result.logits, model.generate(TOKENS, **settings).logits)
    assert graphs.count(ATTENTION) == 2 + 2 * 4


@torch.no_grad()
def test_a_cache_that_grows_as_it_is_filled():
    model = gpt2().eval()
    graphs = Graphs()
    caches = transformers.DynamicCache(), transformers.DynamicCache()
    firesteel.compile(model, backend=graphs, fullgraph=True)(TOKENS, caches[0])
    model(TOKENS, caches[1])
    torch.testing.assert_close(*map(list, caches))
    assert graphs.count(ATTENTION) == 1


class Cached(nn.Module):
    def __init__(self, index, use):
        super().__init__()
        self.layer_idx = index
        self.linear = nn.Linear(4, 4)
        self.use = use

    def forward(self, x, cache):
        keys, _ = cache.update(self.linear(x), x, self.layer_idx)
        return keys.tanh() + self.use(self.layer_idx, cache)


class CachedStack(nn.ModuleList):
    def forward(self, x):
        cache = transformers.DynamicCache()
        for layer in self:
            x = layer(x, cache)
        return x


def caught(index, cache):
    try:
        return (1, 2, 3)[index]
    except TypeError:
        return 0


USES = {
    "caught": caught,
    "arithmetic": lambda index, cache: index + 1,
    "equality": lambda index, cache: 1 if index == 1 else 0,
    "truth": lambda index, cache: 1 if index else 0,
    "membership": lambda index, cache: 1 if index in (0, 2) else 0,
    "lookup": lambda index, cache: {1: 5}.get(index, 0),
    "text": lambda index, cache: 1 if f"{index}" == "1" else 0,
    "type": lambda index, cache: 1 if isinstance(index, int) else 0,
    "another slot": lambda index, cache: cache.layers[0].keys,
    "length": lambda index, cache: len(cache),
}


@pytest.mark.parametrize("use", USES)
@torch.no_grad()
def test_a_layer_that_uses_its_index_for_more_than_its_slot(use):
    check(CachedStack(Cached(i, USES[use]) for i in range(3)), torch.randn(1, 1, 2, 4))


USES_WITH_NO_CACHE = {name: USES[name] for name in list(USES)[:-2]} | {
    "order": lambda index, cache: 1 if index > 0 else 0,
    "passed on": lambda index, cache: 0 if cache is None else cache[index],
}


@pytest.mark.parametrize("use", USES_WITH_NO_CACHE)
@torch.no_grad()
def test_layers_with_no_cache_share_unless_they_use_their_index(use):
    def body(block, x):
        return block.linear(x) + USES_WITH_NO_CACHE[use](block.layer_idx, None)

    # The last two are equal in all.
    graphs = check(Stack([Block(body, layer_idx=at) for at in (0, 1, 2, 2)]), rows())
    assert graphs.count("tanh") == (1 if use == "passed on" else 3)


@torch.no_grad()
def test_hidden_states_are_captured():
    model = bert().eval()
    compiled = firesteel.compile(model, backend="eager")
    expected = model(TOKENS, output_hidden_states=True).hidden_states
    torch.testing.assert_close(compiled(TOKENS, output_hidden_states=True).hidden_states, expected)


def test_save_pretrained_names_the_original_class(tmp_path):
    model = llama()
    firesteel.compile(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@torch.no_grad()
def test_hidden_states_are_collected_by_hooks_around_one_trace():
    model, graphs = llama().eval(), Graphs()
    expected = model(TOKENS, output_hidden_states=True).hidden_states
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    torch.testing.assert_close(compiled(TOKENS, output_hidden_states=True).hidden_states, expected)
    torch.testing.assert_close(compiled(TOKENS).logits, model(TOKENS).logits)
    assert graphs.count("silu") == 2
