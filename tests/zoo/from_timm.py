"""The smallest model of each `timm` family, with its runs of like blocks cut short."""

import functools
import itertools

import timm
import torch
from torch import nn

# Makers' words for a small model, the smallest first.
_SMALL = "test atto zepto femto pico xxs nano micro 050 tiny _xs _ti _t b0 n0 m0 a0 s0 18 small _s"


def names():
    return [family for family in timm.list_modules() if timm.list_models(module=family)]


def attempts(family):
    words = _SMALL.split()

    def rank(name):
        return next((at for at, word in enumerate(words) if word in name), len(words)), len(name)

    name = min(timm.list_models(module=family), key=rank)
    for cut, sizes in itertools.product((True, False), ({"img_size": 64}, {})):
        yield functools.partial(_make, name, cut, sizes), functools.partial(_inputs, sizes)


def _make(name, cut, sizes):
    model = timm.create_model(name, num_classes=7, **sizes)
    if cut:
        _cut_short(model)
    return model


def _cut_short(model):
    """The longest run keeps three blocks, since neighbours may differ. The others keep one."""
    runs = []
    for stack in model.modules():
        if isinstance(stack, nn.Sequential | nn.ModuleList):
            for _, run in itertools.groupby(stack.named_children(), lambda item: _build(item[1])):
                runs.append((stack, [name for name, block in run if list(block.children())]))
    runs.sort(key=lambda run: -len(run[1]))
    for rank, (stack, blocks) in enumerate(runs):
        for name in blocks[1 if rank else 3 :]:
            delattr(stack, name)
    for stack, _ in runs:
        if isinstance(stack, nn.ModuleList):
            del stack[:0]  # Numbers the rest again.


def _build(block):
    return type(block), [weight.shape for weight in block.parameters()]


def _inputs(sizes, model):
    side = model.pretrained_cfg["input_size"][-1]
    for size in (64,) if sizes else (64, 96, side):
        yield {"x": torch.randn(2, 3, size, size)}
