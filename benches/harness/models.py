"""The models. Dropout is off in all of them, so that results can be compared with eager's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from firesteel.bench.workloads import IMAGES, TOKENS, Workload, load

DECODED_TOKENS = 16


def build(name: str, training: bool) -> Workload:
    """Build a built-in model, a Llama of a depth as in `llama-8`, or one of `firesteel bench`'s."""
    torch.manual_seed(0)
    stem, _, depth = name.rpartition("-")
    if ":" in name:
        workload = load(name, training, "cpu")
    elif depth.isdigit():
        workload = _OF_ANY_DEPTH[stem](training, int(depth))
    else:
        workload = _BUILT_IN[name](training)
    workload.model.train(training)
    return workload


def language(
    model: Any, training: bool, shape: tuple[int, int] = (1, TOKENS), **settings: Any
) -> Workload:
    tokens = torch.randint(model.config.vocab_size, shape)
    inputs = {"input_ids": tokens, **settings, **({"labels": tokens} if training else {})}

    def run(call: Callable[..., Any]) -> list[torch.Tensor]:
        output = call(**inputs)
        return [output.loss, output.logits] if training else [output.logits]

    return Workload(model, run)


def vision(model: nn.Module, training: bool, count: int = IMAGES) -> Workload:
    images, labels = torch.randn(count, 3, 224, 224), torch.randint(1000, (count,))

    def run(call: Callable[..., Any]) -> list[torch.Tensor]:
        logits = call(images)
        return [nn.functional.cross_entropy(logits, labels), logits] if training else [logits]

    return Workload(model, run)


def _llama_model(depth: int) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=688,
        num_attention_heads=4,
        num_hidden_layers=depth,
    )
    return transformers.LlamaForCausalLM(config)


def _llama(training: bool, depth: int = 32) -> Workload:
    return language(_llama_model(depth), training, use_cache=False)


def _decoding(training: bool, depth: int = 8) -> Workload:
    return decoding(_llama_model(depth))


def decoding(model: Any) -> Workload:
    import transformers

    config = model.config
    tokens = torch.randint(config.vocab_size, (DECODED_TOKENS, 1, 1)).unbind()
    cache = transformers.StaticCache(config=config, max_cache_len=TOKENS)
    heads, width = config.num_key_value_heads, config.head_dim
    cache.early_initialization(1, heads, width, model.dtype, model.device)

    def run(call: Callable[..., Any]) -> list[torch.Tensor]:
        cache.reset()
        # Inductor's CUDA graphs overwrite the result of the call before.
        return [call(input_ids=token, past_key_values=cache).logits.clone() for token in tokens]

    return Workload(model, run)


def _generation(training: bool) -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    prompt = torch.randint(model.config.vocab_size, (1, DECODED_TOKENS))
    length = {"min_new_tokens": DECODED_TOKENS, "max_new_tokens": DECODED_TOKENS}
    return Workload(model, lambda call: [call.generate(prompt, do_sample=False, **length)])


def _gpt2(training: bool, pretrained: str | None = None) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    if pretrained:
        model = GPT2LMHeadModel.from_pretrained(pretrained, **no_dropout)
    else:
        model = GPT2LMHeadModel(GPT2Config(**no_dropout))
    model.loss_type = "ForCausalLM"  # Without it the loss logs a warning, which breaks the graph.
    return language(model, training, use_cache=False)


def _bert(training: bool) -> Workload:
    from transformers import BertForMaskedLM

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = BertForMaskedLM.from_pretrained("google-bert/bert-base-uncased", **no_dropout)
    return language(model, training)


def _t5(training: bool) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    model = T5ForConditionalGeneration(T5Config(dropout_rate=0.0, decoder_start_token_id=0))
    decoder_tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    return language(model, training, decoder_input_ids=decoder_tokens, use_cache=False)


def _timm(name: str, pretrained: bool = False, **settings: Any) -> Callable[[bool], Workload]:
    def make(training: bool) -> Workload:
        import timm

        return vision(timm.create_model(name, pretrained=pretrained, **settings), training)

    return make


_OF_ANY_DEPTH = {"llama": _llama, "decoding": _decoding}
_BUILT_IN: dict[str, Callable[[bool], Workload]] = {
    **_OF_ANY_DEPTH,
    "generation": _generation,
    "gpt2": _gpt2,
    "distilgpt2": lambda training: _gpt2(training, "distilbert/distilgpt2"),
    "bert": _bert,
    "t5": _t5,
    "vit": _timm("vit_small_patch16_224"),
    "resnet18": _timm("resnet18.a1_in1k", pretrained=True),
    "resnet50": _timm("resnet50.a1_in1k", pretrained=True),
    # With the default layer scale of 1e-6, a wrong block would not show in the output.
    "convnext": _timm("convnext_atto", ls_init_value=0.1),
}
