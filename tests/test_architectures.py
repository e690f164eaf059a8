"""Architectures unlike each other, built small from their configs, match eager."""

import pytest
import timm
import torch
import transformers
from torch.utils._pytree import tree_leaves

import firesteel

pytestmark = pytest.mark.slow


VOCABULARY = 61
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "intermediate_size": 48}


def tokens(**more):
    return {"input_ids": torch.randint(1, VOCABULARY, (2, 9)), **more}


def padded():
    return tokens(attention_mask=(torch.arange(9) < torch.tensor([[9], [6]])).long())


def images(side=32):
    return torch.randn(3, 3, side, side)


def hugging_face(model, config, **settings):
    return getattr(transformers, model)(getattr(transformers, config)(**settings))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    model = hugging_face("T5Model", "T5Config", vocab_size=VOCABULARY, **sizes)
    return model, padded() | {"decoder_input_ids": tokens()["input_ids"][:, :5], "use_cache": False}


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0}
    model = hugging_face("WhisperModel", "WhisperConfig", vocab_size=VOCABULARY, **sizes)
    text = tokens()["input_ids"]
    return model, {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": text}


def vit():
    sizes = {"image_size": 32, "patch_size": 8, **TEXT, **HEADS}
    return hugging_face("ViTModel", "ViTConfig", **sizes), {"pixel_values": images()}


def mixture_of_experts():
    sizes = {"num_local_experts": 4, "num_key_value_heads": 2, **TEXT, **HEADS}
    return hugging_face("MixtralForCausalLM", "MixtralConfig", **sizes), tokens(use_cache=False)


def state_space():
    return hugging_face("MambaModel", "MambaConfig", state_size=4, **TEXT), tokens(use_cache=False)


def disentangled_attention():
    sizes = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], **TEXT, **HEADS}
    return hugging_face("DebertaV2Model", "DebertaV2Config", **sizes), padded()


def sliding_window():
    sizes = {"head_dim": 8, "num_key_value_heads": 2, "sliding_window": 4, **TEXT, **HEADS}
    return hugging_face("Gemma2ForCausalLM", "Gemma2Config", **sizes), padded() | {
        "use_cache": False
    }


def wav2vec():
    sizes = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3), **TEXT, **HEADS}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    sizes |= {"mask_time_prob": 0.0, "layerdrop": 0.0}
    model = hugging_face("Wav2Vec2Model", "Wav2Vec2Config", **sizes)
    return model, {"input_values": torch.randn(2, 120)}


def segformer():
    sizes = {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16]}
    sizes |= {"sr_ratios": [2, 1], "num_attention_heads": [1, 2], "decoder_hidden_size": 8}
    sizes |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2], "drop_path_rate": 0.0}
    model = hugging_face("SegformerForSemanticSegmentation", "SegformerConfig", **sizes)
    return model, {"pixel_values": images()}


def convnext():
    model = timm.models.ConvNeXt(depths=(1, 1, 2, 1), dims=(8, 16, 24, 32), num_classes=7)
    return model, {"x": images(64)}


def mobilenet():
    return timm.create_model("mobilenetv3_small_050", num_classes=7), {"x": images(64)}


def swin():
    sizes = {"img_size": 32, "embed_dim": 8, "window_size": 4, "drop_path_rate": 0.0}
    model = timm.models.SwinTransformer(depths=(2, 1), num_heads=(1, 2), num_classes=7, **sizes)
    return model, {"x": images()}


ARCHITECTURES = [
    *(t5, whisper, vit, mixture_of_experts, state_space, disentangled_attention),
    *(sliding_window, wav2vec, segformer, convnext, mobilenet, swin),
]


def step(call, model, inputs):
    """The outputs, and in training every gradient and buffer."""
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training):
        outputs = [out for out in tree_leaves(call(**inputs)) if isinstance(out, torch.Tensor)]
    if not model.training:
        return outputs
    loss = sum((out * torch.linspace(-1, 1, out.numel()).view_as(out)).mean() for out in outputs)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    return [*outputs, *gradients, *(buffer.clone() for buffer in model.buffers())]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("build", ARCHITECTURES)
def test_it_matches_eager(build, training):
    results = []
    for compile_it in (False, True):
        torch.manual_seed(0)
        model, inputs = build()
        call = model.train(training)
        if compile_it:
            call = torch.compile(model, backend="firesteel", options={"eager_random": True})
        results.append(step(call, model, inputs))
    want, got = results
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert firesteel.stats().kernels > 0
