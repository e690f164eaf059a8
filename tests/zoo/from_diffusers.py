"""The main denoisers and autoencoders of `diffusers`. Their sizes follow no common naming."""

import functools

import diffusers
import torch

# Two heads of 16, three layers, and six tokens of text that are 32 wide.
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_STACK = _HEADS | {"num_layers": 3, "in_channels": 4, "out_channels": 4}
_TWO_STAGES = {"block_out_channels": (32, 32), "layers_per_block": 1}
_DOWN = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 32}
_JOINT = {"joint_attention_dim": 32}
_SMALL_VAE = {"block_out_channels": (8,), "layers_per_block": 2, "norm_num_groups": 2}

# A tuple is the shape of a random tensor. Some models take the sine of 1,000 times the step.
_TEXT = {"encoder_hidden_states": (2, 6, 32), "timestep": torch.tensor([0, 1])}
_IMAGE = _TEXT | {"hidden_states": (2, 4, 4, 4)}
_VIDEO = _TEXT | {"hidden_states": (2, 4, 2, 4, 4)}
_PATCHES = _TEXT | {"hidden_states": (2, 16, 4)}
_POOLED = {"pooled_projections": (2, 32)}
_MASK = {"encoder_attention_mask": torch.arange(6) < torch.tensor([[6], [4]])}
_PICTURE = {"sample": (2, 3, 8, 8)}

_MODELS = {
    "UNet2DModel": (
        _TWO_STAGES
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        _PICTURE | {"timestep": _TEXT["timestep"]},
    ),
    "UNet2DConditionModel": (
        _TWO_STAGES | _DOWN | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        _TEXT | {"sample": (2, 4, 8, 8)},
    ),
    "UNet3DConditionModel": (
        _TWO_STAGES
        | {"down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"), "cross_attention_dim": 32}
        | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"), "attention_head_dim": 8},
        _TEXT | {"sample": (2, 4, 2, 8, 8)},
    ),
    "ControlNetModel": (
        _TWO_STAGES | _DOWN | {"conditioning_embedding_out_channels": (8, 8)},
        _TEXT | {"sample": (2, 4, 8, 8), "controlnet_cond": (2, 3, 16, 16)},
    ),
    "AutoencoderKL": (_SMALL_VAE, _PICTURE | {"sample_posterior": True}),
    "AutoencoderKLWan": (
        {"base_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]},
        {"sample": (1, 3, 1, 8, 8)},
    ),
    "AutoencoderTiny": (
        {"encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8)}
        | {"num_encoder_blocks": (1, 2), "num_decoder_blocks": (2, 1)},
        _PICTURE,
    ),
    "VQModel": (_SMALL_VAE, _PICTURE),
    "AuraFlowTransformer2DModel": (
        _HEADS
        | _JOINT
        | {"num_mmdit_layers": 2, "num_single_dit_layers": 2}
        | {"caption_projection_dim": 32, "sample_size": 4},
        _IMAGE,
    ),
    "CogVideoXTransformer3DModel": (
        _STACK
        | {"text_embed_dim": 32, "time_embed_dim": 8, "max_text_seq_length": 6}
        | {"sample_width": 4, "sample_height": 4, "sample_frames": 5},
        _TEXT | {"hidden_states": (2, 2, 4, 4, 4)},
    ),
    "DiTTransformer2DModel": (
        _STACK | {"sample_size": 4},
        {"hidden_states": (2, 4, 4, 4)}
        | dict.fromkeys(("timestep", "class_labels"), _TEXT["timestep"]),
    ),
    "FluxTransformer2DModel": (
        _STACK
        | _JOINT
        | {"num_single_layers": 3, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)},
        _PATCHES | _POOLED | {"img_ids": (16, 3), "txt_ids": (6, 3)},
    ),
    "Flux2Transformer2DModel": (
        _STACK | _JOINT | {"num_single_layers": 3, "axes_dims_rope": (4, 4, 4, 4)},
        _PATCHES | {"img_ids": (16, 4), "txt_ids": (6, 4), "guidance": (2,)},
    ),
    "HunyuanVideoTransformer3DModel": (
        _STACK
        | {"num_single_layers": 2, "text_embed_dim": 32, "pooled_projection_dim": 32}
        | {"rope_axes_dim": (4, 4, 8)},
        _VIDEO | _POOLED | _MASK | {"guidance": (2,)},
    ),
    "LTXVideoTransformer3DModel": (
        _STACK | {"cross_attention_dim": 32, "caption_channels": 32},
        _PATCHES | _MASK | {"num_frames": 1, "height": 4, "width": 4},
    ),
    "MochiTransformer3DModel": (
        _STACK | {"pooled_projection_dim": 16, "text_embed_dim": 32, "time_embed_dim": 8},
        _VIDEO | _MASK,
    ),
    "PixArtTransformer2DModel": (
        _STACK | {"cross_attention_dim": 32, "caption_channels": 32, "sample_size": 4},
        _IMAGE,
    ),
    "QwenImageTransformer2DModel": (
        _STACK | _JOINT | {"axes_dims_rope": (4, 4, 8)},
        _PATCHES | {"img_shapes": [(1, 4, 4)] * 2},
    ),
    "SanaTransformer2DModel": (
        _STACK
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
        | {"cross_attention_dim": 32, "caption_channels": 32, "sample_size": 4},
        _IMAGE,
    ),
    "SD3Transformer2DModel": (
        _STACK
        | _JOINT
        | {"caption_projection_dim": 32, "pooled_projection_dim": 32, "sample_size": 4},
        _IMAGE | _POOLED,
    ),
    "WanTransformer3DModel": (
        _STACK | {"text_dim": 32, "ffn_dim": 48, "rope_max_seq_len": 32},
        _VIDEO,
    ),
}


def names():
    return sorted(_MODELS)


def attempts(name):
    settings, inputs = _MODELS[name]

    def inputs_for(model):
        yield {key: torch.randn(x) if isinstance(x, tuple) else x for key, x in inputs.items()}

    yield functools.partial(getattr(diffusers, name), **settings), inputs_for
