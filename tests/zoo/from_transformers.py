"""Every model type of `transformers`, from its default config with the sizes cut down."""

import functools
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

DEPTH, WIDTH, HEADS, VOCABULARY, SIDE, TOKENS = 3, 32, 2, 128, 32, 8
_MOST_WEIGHTS = 40_000_000

# What a whole number in a config becomes, if it is larger. The first pattern that fits counts.
_COUNTS = {
    r"(.*_)?(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_(layers|depth)|depth|layers": DEPTH,
    r"first_k_dense_replace|num_dense_layers|n_shared_experts|n_group|topk_group": 1,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(\w+_)?(n|num)_(local_|routed_|zero_)?experts|zero_expert_num|num_(object_)?queries": 4,
    r"(\w+_)?(intermediate|ffn|ff|mlp|ffn_hidden|feedforward)_(size|dim)(_mlp)?|d_ff|dff": 48,
    r"d_inner|dim_feedforward": 48,
    r"(\w+_)?vocab_size(_\w+)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"(\w+_)?chunk_size": 8,
}
_WIDTHS = {
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"(\w+_)?(n|num)_(\w+_)?heads?|(\w+_)?attention_heads": HEADS,
    r"(mamba_)?n_groups": 1,
    r"qk_(rope|nope)_head_dim": WIDTH // HEADS // 2,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|\w+_lora_rank": WIDTH // HEADS,
    r"rotary_dim|(\w+_)?(state_size|d_state)": 8,
    r"(\w+_)?(hidden|embed|embedding|projection|proj|model|output|feature)_(size|dims?)": WIDTH,
    r"d_model|n_embd|dim|emb_dim|d_embed|hidden_size_\w+|\w+_width|\w+_hidden_channels": WIDTH,
}
_PICTURES = {r"image_size": SIDE, r"patch_size": 8}
_RATES = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|jitter|mask_\w+_prob).*")
_STAGES = re.compile(r"(\w+_)?depths|num_blocks|stage_num_blocks|num_block_repeats|depth")


@functools.cache
def _classes():
    """For each type, the bare model, or else the first that has a head."""
    found = {}
    for table, classes in vars(modeling_auto).items():
        if table.startswith("MODEL_") and table.endswith("_NAMES"):
            for kind, name in classes.items():
                found.setdefault(kind, name if isinstance(name, str) else name[0])
    return found


def names():
    return sorted({name: kind for kind, name in reversed(_classes().items())}.values())


def attempts(kind):
    """From the smallest. Sizes depend on each other in many ways, so some have to stay."""
    for rules in (_COUNTS | _WIDTHS | _PICTURES, _COUNTS | _WIDTHS, _COUNTS):
        yield functools.partial(_make, kind, rules), _inputs


def _make(kind, rules):
    cls = getattr(transformers, _classes()[kind])
    config = _shrunk(transformers.CONFIG_MAPPING[kind](), rules)
    if cls.config_class is not None and not isinstance(config, cls.config_class):
        parts = (x for x in vars(config).values() if isinstance(x, cls.config_class))
        config = next(parts, config)
    weights = 0

    def count(module, name, weight):
        nonlocal weights
        weights += 0 if weight is None else weight.numel()
        if weights > _MOST_WEIGHTS:
            raise MemoryError(f"too many weights at {type(module).__name__}.{name}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        return cls(config).float()


def _shrunk(config, rules):
    """Made anew, so that the config works out again whatever follows from its sizes."""
    accepted = inspect.signature(type(config).__init__).parameters
    old = {name: value for name, value in vars(config).items() if name in accepted}
    depths = {v for name, v in old.items() if type(v) is int and _limit(name, rules) == DEPTH}
    changes = {}
    for name, value in old.items():
        new = _smaller(name, value, rules, depths)
        if new is not value:
            changes[name] = new
    try:
        return type(config)(**changes)
    except Exception:
        for name, value in changes.items():
            setattr(config, name, value)
        return config


def _limit(name, rules):
    return next((most for pattern, most in rules.items() if re.fullmatch(pattern, name)), None)


def _smaller(name, value, rules, depths):
    if isinstance(value, transformers.PreTrainedConfig):
        return _shrunk(value, rules)
    if name == "use_cache":
        return False
    if type(value) is float and _RATES.fullmatch(name):
        return 0.0
    if type(value) is int:
        if re.fullmatch(r".*token_(id|index)|.*_idx", name) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 59
        return min(value, _limit(name, rules) or value)
    if isinstance(value, list | tuple) and value:
        if _STAGES.fullmatch(name) and all(type(n) is int for n in value):
            deepest = value.index(max(value))
            return type(value)(min(n, DEPTH if i == deepest else 1) for i, n in enumerate(value))
        if len(value) in depths and len(value) > DEPTH and not name.startswith(("conv", "tdnn")):
            # One for each layer: the first kind, and another between if there is one.
            other = next((x for x in value if x != value[0]), value[0])
            is_rare = value.count(value[0]) < value.count(other)
            return type(value)([value[0], other, other if is_rare else value[0]])
        if name.endswith("token_id"):
            return [_smaller(name, x, rules, depths) for x in value]
    if name == "rope_parameters" and value and "mrope_section" in value and _limit("dim", rules):
        pairs = int(WIDTH // HEADS * value.get("partial_rotary_factor", 1)) // 2
        return value | {"mrope_section": [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]}
    return value


def _setting(config, *names, default=None):
    """From the config or a part of it."""
    parts = [x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig)]
    parts.sort(key=lambda part: "vision" not in type(part).__name__.lower())
    found = (getattr(part, name, None) for name in names for part in (config, *parts))
    return next((x for x in found if x is not None), default)


def _inputs(model):
    """Guesses from the names of the parameters, those that reach most of the model first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(3, 20, (2, TOKENS))
    text = {"input_ids": ids}
    if "attention_mask" in takes:
        text["attention_mask"] = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [6]])).long()
    decoder = {"decoder_input_ids": ids[:, :5].clone()} if "decoder_input_ids" in takes else {}
    media = list(_media(config, takes))
    if "input_ids" in takes:
        marker = _setting(config, "image_token_id", "image_token_index")
        for more in media:
            if marker is None or "pixel_values" not in more:
                yield text | more | decoder
                continue
            for count in (1, 4, 16, 17):
                yield {"input_ids": torch.cat([torch.full((2, count), marker), ids], 1)} | more
        yield text | decoder
    for more in media:
        yield more | decoder


def _media(config, takes):
    size = _setting(config, "image_size", default=2 * SIDE)
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = _setting(config, "num_channels", default=3)
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    for name in {"pixel_values", "pixel_values_videos"} & takes.keys():
        if name == "pixel_values" or "pixel_values" not in takes:
            for shape in dict.fromkeys([(2 * SIDE,) * 2, sides] if sides[0] > 64 else [sides]):
                yield {name: torch.randn(2, channels, *shape)}
            yield {name: torch.randn(2, frames, channels, *sides)}
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_size", default=80)
    if "input_values" in takes:
        length = _setting(config, "max_length", default=32)
        for shape in ((2, 1600), (2, 1, 1600), (2, length, bins)):
            yield {"input_values": torch.randn(shape)}
    if "input_features" in takes:
        length = 2 * _setting(config, "max_source_positions", default=16)
        features = _setting(config, "feature_projection_input_dim", default=bins)
        for shape in ((2, 32, features), (2, bins, min(length, 3000))):
            yield {"input_features": torch.randn(shape)}
    if "past_values" in takes:
        length = _setting(config, "context_length", default=32)
        yield {"past_values": torch.randn(2, length, _setting(config, "num_input_channels") or 1)}
        yield {"past_values": torch.randn(2, length)}
