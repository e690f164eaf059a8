"""A model with its inputs, and the three ways to name one on the command line."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..pytree import tree_leaves, tree_map
from .probes import Results

TOKENS = 128
IMAGES = 4
_AUDIO_SAMPLES = 16_000

# A model, or its compiled form.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    # Calls the model, or its compiled form. In training the first result is the loss.
    run: Callable[[Call], list[torch.Tensor]]

    def finished(self, outputs: list[torch.Tensor], training: bool) -> Results:
        """Give a run's outputs and, after its backward if it is for training, the gradients."""
        if not training:
            return outputs, []
        outputs[0].backward()
        gradients = [parameter.grad for parameter in self.model.parameters()]
        self.model.zero_grad()
        return outputs, gradients


def load(source: str, training: bool, device: str) -> Workload:
    """Build `hf:NAME`, `timm:NAME` or `module:function`, the same in every process."""
    torch.manual_seed(0)
    library, _, name = source.partition(":")
    builders = {"hf": _from_transformers, "timm": _from_timm}
    built = builders[library](name) if library in builders else pkgutil.resolve_name(source)()
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise TypeError(f"{source} has to return a module and its inputs, as `model, (x, y)`.")
    model, inputs = built
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    args, kwargs = tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, (args, kwargs))

    def run(call: Call) -> list[torch.Tensor]:
        tensors = [x for x in tree_leaves(call(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        if not tensors:
            raise TypeError("The model returns no tensor, so its results cannot be checked.")
        return _with_loss(tensors) if training else tensors

    return Workload(model.to(device).train(training), run)


def _with_loss(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Put a loss first: the model's own if it starts with a scalar, or else the mean square."""
    trained = [x for x in outputs if x.requires_grad]
    if not trained:
        raise ValueError("No output of the model requires a gradient, so it cannot be trained.")
    if trained[0] is outputs[0] and outputs[0].dim() == 0:
        return outputs
    return [torch.stack([x.abs().float().square().mean() for x in trained]).sum(), *outputs]


def _from_transformers(name: str) -> tuple[nn.Module, dict[str, object]]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    architecture, *_ = config.architectures or ["AutoModel"]
    model = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    text = config.get_text_config()
    length = min(TOKENS, getattr(text, "max_position_embeddings", None) or TOKENS)
    inputs: dict[str, object]
    match model.main_input_name:
        case "input_ids":
            inputs = {"input_ids": torch.randint(text.vocab_size, (1, length))}
        case "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            inputs = {"pixel_values": torch.randn(IMAGES, config.num_channels, *sides)}
        case "input_values":
            inputs = {"input_values": torch.randn(1, _AUDIO_SAMPLES)}
        case other:
            raise ValueError(f"{name} takes `{other}`. Make its inputs in a module:function.")
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(text.vocab_size, (1, length))
    if hasattr(text, "use_cache"):
        inputs["use_cache"] = False
    return model, inputs


def _from_timm(name: str) -> tuple[nn.Module, torch.Tensor]:
    import timm

    # A tag, as in `resnet18.a1_in1k`, names the weights.
    model = timm.create_model(name, pretrained="." in name)
    return model, torch.randn(IMAGES, *model.pretrained_cfg["input_size"])
