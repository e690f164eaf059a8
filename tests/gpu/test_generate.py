"""Hugging Face's `generate` with a static cache."""

import pytest
import torch

import firesteel
from tests.gpu.support import MODES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way_in", ["backend", "compile"])
def test_it_gives_eagers_tokens(gpu, way_in, mode):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(
        vocab_size=999, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, **sizes
    )
    model = transformers.LlamaForCausalLM(config).to(gpu).eval()
    prompts = [torch.randint(3, 999, (1, 9), device=gpu) for _ in range(2)]
    settings = {"min_new_tokens": 24, "max_new_tokens": 24, "cache_implementation": "static"}
    wanted = [model.generate(prompt, disable_compile=True, **settings) for prompt in prompts]
    if way_in == "compile":
        model = firesteel.compile(model, mode=mode)
    else:
        settings["compile_config"] = transformers.CompileConfig(backend="firesteel", mode=mode)
        settings["compile_config"]._compile_all_devices = True
    for prompt, tokens in zip(prompts, wanted):
        assert model.generate(prompt, **settings).equal(tokens)
    assert firesteel.stats().kernels and len(wanted[0].unique()) > 12
