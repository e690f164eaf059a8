"""Every model type of `transformers`, from its default config with the sizes cut down."""

import contextlib
import copy
import functools
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

DEPTH, HEADS, VOCABULARY, SIDE, TOKENS = 3, 2, 128, 32, 8
_MOST_WEIGHTS = 25_000_000

# What a number in a config becomes, if it is larger. The first pattern that fits counts.
_DEPTHS = {
    r"num_kv_shared_layers": 0,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"(.*_)?(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_(layers|depth)|depth|layers": DEPTH,
    r"(\w+_)?(depth|width)_coefficient": 0.25,
}
# These a config may also leave to its user.
_NEEDED = {
    r"n_shared_experts|n_group|topk_group": 1,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(\w+_)?(n|num)_(local_|routed_|zero_)?experts|zero_expert_num|prediction_length": 4,
    r"(\w+_)?(intermediate|ffn|ff|mlp|ffn_hidden|feedforward)_(size|dim)(_mlp)?|d_ff|dff": 48,
    r"(\w+_)?vocab(_size(_\w+)?)?": VOCABULARY,
}
_COUNTS = _NEEDED | {
    r"num_(object_)?queries": 4,
    r"d_inner|dim_feedforward": 48,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"context_length": 128,
    r"(\w+_)?chunk_size": 8,
}
_PICTURES = {r"image_size": SIDE, r"patch_size": 8, r"window_size": 4}
_RATES = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|jitter|mask_\w+_prob).*")
_STAGES = re.compile(r"(\w+_)?depths|num_blocks|stage_num_blocks|num_block_repeats")


def _widths(width):
    return {
        r"mamba_(n|num)_heads": 2 * HEADS,
        r"(\w+_)?(n|num)_(\w+_)?heads?|(\w+_)?attention_heads": HEADS,
        r"(mamba_)?n_groups|expand": 1,
        r"qk_head_dim": 2 * width // HEADS,
        r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|\w+_lora_rank": width // HEADS,
        r"rotary_dim|(\w+_)?(state_size|d_state)": 8,
        r"(\w+_)?(hidden|embed|embedding|projection|proj|model|output|feature)_(size|dims?)": width,
        r"d_model|n_embd|dim|emb_dim|d_embed|hidden_size_\w+|\w+_width|conv_dim": width,
        r"(\w+_hidden|base|latent)_channels|upsample_groups": width,
    }


@functools.cache
def _classes():
    """For each type, the bare model, or else the first that has a head."""
    found = {}
    for table, classes in vars(modeling_auto).items():
        if table.startswith("MODEL_") and table.endswith("_NAMES"):
            for kind, name in classes.items():
                found.setdefault(kind, name if isinstance(name, str) else name[0])
    return found


@functools.cache
def _architectures():
    """Each with the types that are parts of it, such as its text model, in the same package."""
    parts = {}
    for kind in sorted(_classes(), key=len):
        package = model_type_to_module_name(kind)
        is_part = package != kind.replace("-", "_") and kind.startswith(f"{package}_")
        parts.setdefault(package if is_part and package in parts else kind, []).append(kind)
    return parts


def names():
    return sorted({_classes()[kind]: kind for kind in reversed(_architectures())}.values())


def attempts(architecture):
    """From the smallest. Sizes depend on each other in many ways, so some have to stay."""
    narrow, wide = _COUNTS | _widths(32), _COUNTS | _widths(256)
    sizes = [narrow | _PICTURES, narrow, wide | _PICTURES, _COUNTS]
    for kind in _architectures()[architecture]:
        for rules in (*(_DEPTHS | x for x in sizes), narrow | _PICTURES, narrow):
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
        # On the meta device, a model that is too large is quick to find.
        with torch.device("meta"), contextlib.suppress(RuntimeError, NotImplementedError):
            cls(copy.deepcopy(config))
        weights = 0
        return cls(config).float()


def _shrunk(config, rules):
    """Made anew, so that the config works out again whatever follows from its sizes."""
    accepted = inspect.signature(type(config).__init__).parameters
    old = {name.removeprefix("_"): value for name, value in vars(config).items()}
    old = {name: value for name, value in old.items() if name in accepted}
    depths = {v for name, v in old.items() if type(v) is int and _limit(name, rules) == DEPTH}
    new = {name: _smaller(name, value, rules, depths) for name, value in old.items()}
    try:
        # The config that holds this one may have chosen values too.
        plain = type(config)()
        return type(config)(**{k: v for k, v in new.items() if v != getattr(plain, k, None)})
    except Exception:
        for name, value in new.items():
            if value is not old[name]:
                setattr(config, name, value)
        return config


def _limit(name, rules):
    return next((most for pattern, most in rules.items() if re.fullmatch(pattern, name)), None)


def _smaller(name, value, rules, depths):
    if isinstance(value, transformers.PreTrainedConfig):
        return _shrunk(value, rules)
    if name == "use_cache":
        return False
    if value is None:
        given = {"pad_token_id": 1, "head_dim": _limit("head_dim", rules)}
        return given.get(name, _limit(name, _NEEDED))
    if type(value) is float and _RATES.fullmatch(name):
        return 0.0
    if type(value) in (int, float):
        if re.fullmatch(r".*token_(id|index)|.*_idx", name) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 59
        most = _limit(name, rules)
        return value if most is None else min(value, type(value)(most))
    if not (isinstance(value, list | tuple) and value):
        return value
    are_numbers = all(type(n) is int for n in value)
    if are_numbers and (name == "depth" or _STAGES.fullmatch(name)):
        deepest = value.index(max(value))
        return type(value)(min(n, DEPTH if i == deepest else 1) for i, n in enumerate(value))
    if len(value) in depths and len(value) > DEPTH and not (are_numbers and len(value) < 8):
        # One for each layer: the first kind, and the commoner of that and the next kind twice.
        other = next((x for x in value if x != value[0]), value[0])
        value = [value[0], other, max(value[0], other, key=value.count)]
    return type(value)(_smaller(name, x, rules, ()) if type(x) is int else x for x in value)


def _setting(config, *names, default=None):
    """From the config or a part of it."""
    parts = [x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig)]
    parts.sort(key=lambda part: "vision" not in type(part).__name__.lower())
    for name, part in itertools.product(names, (config, *parts)):
        if (value := getattr(part, name, None)) is not None:
            return value
    return next((x for part in parts if (x := _setting(part, *names)) is not None), default)


def _inputs(model):
    """Guesses from the names of the parameters, those that reach most of the model first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(3, 20, (2, TOKENS))
    extras = {
        "attention_mask": (torch.arange(TOKENS) < torch.tensor([[TOKENS], [6]])).long(),
        "bbox": torch.randint(20, (2, TOKENS, 4)).sort().values,
        "qformer_input_ids": ids.clone(),
        "lang_ids": torch.zeros(2, dtype=torch.long),
    }
    text = {"input_ids": ids} | {name: x for name, x in extras.items() if name in takes}
    decoder = {"decoder_input_ids": ids[:, :5].clone()} if "decoder_input_ids" in takes else {}
    media = [*_pictures(config, takes), *_signals(config, takes)]
    if "input_ids" in takes:
        marker = _setting(config, "image_token_id", "image_token_index")
        for more in media:
            if marker is None or "pixel_values" not in more:
                yield text | more | decoder
                continue
            for count in (4, 16, 1, 17):
                yield {"input_ids": torch.cat([torch.full((2, count), marker), ids], 1)} | more
        yield text | decoder
    for more in media:
        yield more | decoder


def _pictures(config, takes):
    size = _setting(config, "image_size", default=2 * SIDE)
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = _setting(config, "num_channels", default=3)
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    if name := next((x for x in ("pixel_values", "pixel_values_videos") if x in takes), None):
        for shape in [(2 * SIDE,) * 2, sides] if sides[0] > 2 * SIDE else [sides]:
            if shape[0] <= 256:
                yield {name: torch.randn(2, channels, *shape)}
                yield {name: torch.randn(2, frames, channels, *shape)}


def _signals(config, takes):
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_size", default=80)
    if "input_values" in takes:
        length = _setting(config, "max_length", default=32)
        for shape in ((2, 1600), (2, 1, 1600), (2, length, bins)):
            yield {"input_values": torch.randn(shape)}
    if "input_features" in takes:
        length = 2 * _setting(config, "max_source_positions", default=16)
        features = _setting(config, "feature_projection_input_dim", "input_dim", default=bins)
        for shape in ((2, 32, features), (2, bins, min(length, 3000))):
            yield {"input_features": torch.randn(shape)}
    if "past_values" in takes:
        length = _setting(config, "context_length", default=32)
        yield {"past_values": torch.randn(2, length, _setting(config, "num_input_channels") or 1)}
        yield {"past_values": torch.randn(2, length)}
