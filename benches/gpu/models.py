"""The models at sizes that a GPU is used for. Random weights need no download."""

from collections.abc import Callable
from typing import Any

import torch

from firesteel.bench.workloads import Workload

from ..harness import models as small
from ..harness.models import decoding, language, vision

_LLAMA_1B = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_hidden_layers": 22,
}


def build(name: str, training: bool, shrunk: bool) -> Workload:
    """`shrunk` is for a rehearsal: it keeps the structure, with few layers and small inputs."""
    torch.manual_seed(0)
    if name == "llama-32":
        return small.build("llama-2" if shrunk else name, training)
    workload = _BUILDERS[name](training, shrunk)
    workload.model.train(training)
    return workload


def _llama(shrunk: bool, dtype: torch.dtype = torch.float32) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    fewer = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    config = LlamaConfig(**_LLAMA_1B | (fewer if shrunk else {}))
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _llama_1b(training: bool, shrunk: bool) -> Workload:
    return language(_llama(shrunk), training, (2, 8 if shrunk else 1024), use_cache=False)


def _decoding(training: bool, shrunk: bool) -> Workload:
    return decoding(_llama(shrunk, torch.bfloat16))


def _gpt2(training: bool, shrunk: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    fewer = {"n_layer": 2, "n_embd": 48, "vocab_size": 99} if shrunk else {}
    model = GPT2LMHeadModel(GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, **fewer))
    model.loss_type = "ForCausalLM"
    return language(model, training, (2, 8) if shrunk else (8, 1024), use_cache=False)


def _bert(training: bool, shrunk: bool) -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    fewer = {"num_hidden_layers": 2, "hidden_size": 48, "vocab_size": 99} if shrunk else {}
    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **fewer)
    return language(BertForMaskedLM(config), training, (2, 8) if shrunk else (16, 512))


def _t5(training: bool, shrunk: bool) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    fewer = {"num_layers": 2, "d_model": 48, "d_ff": 64, "vocab_size": 99} if shrunk else {}
    config = T5Config(dropout_rate=0.0, decoder_start_token_id=0, **fewer)
    shape = (2, 8) if shrunk else (16, 512)
    given = {"decoder_input_ids": torch.randint(config.vocab_size, shape), "use_cache": False}
    return language(T5ForConditionalGeneration(config), training, shape, **given)


def _vit(training: bool, shrunk: bool) -> Workload:
    import timm

    fewer = {"depth": 2, "embed_dim": 48} if shrunk else {}
    return vision(timm.create_model("vit_base_patch16_224", **fewer), training, 1 if shrunk else 64)


def _resnet50(training: bool, shrunk: bool) -> Workload:
    import timm

    fewer = {"layers": (2, 1, 1, 1), "channels": (8, 8, 8, 8)} if shrunk else {}
    model = timm.create_model("resnet50", **fewer)
    # At the default of zero a wrong block would not show. At one, rounding drowns the gradients.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.constant_(parameter, 0.1)
    return vision(model, training, 2 if shrunk else 128)


_BUILDERS: dict[str, Callable[[bool, bool], Workload]] = {
    "llama-1b": _llama_1b,
    "decoding": _decoding,
    "gpt2": _gpt2,
    "bert": _bert,
    "t5": _t5,
    "vit": _vit,
    "resnet50": _resnet50,
}
