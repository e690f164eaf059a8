"""The models in the files of format 1. They use each part of it that a CPU can.

`write` made those files, on a machine with AVX2. Once released, they are never written again.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import firesteel

FIRST = Path(__file__).with_name("format_1.firesteel")
FIRST_ATTENTION = FIRST.with_stem("format_1_attention")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(4, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.wide = nn.Conv2d(16, 16, 3, padding=1)
        self.depthwise = nn.Conv2d(16, 16, 3, groups=16)
        self.words, self.mix = nn.Embedding(9, 16), nn.Linear(16, 16)
        self.register_buffer("narrow", torch.empty(16, 16, dtype=torch.bfloat16))
        self.register_buffer("total", torch.zeros(16))
        # No generator's numbers are promised to stay.
        for at, weight in enumerate([*self.parameters(), self.narrow]):
            waves = (torch.arange(weight.numel(), dtype=torch.float64) * (at + 1.5)).sin()
            weight.data.copy_(waves.view_as(weight) / 4)
        self.eval()

    def forward(self, images, tokens, scale=0.5):
        pixels = self.norm(self.stem(images)).relu()
        pixels = self.depthwise(F.gelu(self.wide(pixels)) + pixels).mean((2, 3))
        words = self.words(tokens)[:, None]
        words = F.scaled_dot_product_attention(words, words, words, is_causal=True)
        scores = (self.mix(words).sum((1, 2)) * scale + pixels) @ self.narrow.float()
        scores = torch.cond(scores.sum() < 1e9, torch.sin, torch.cos, (scores,))
        self.total += scores.sum(0)
        return {"scores": scores, "rest": (self.total.sort()[0], [len(images), None])}


def attention(x, weight):
    heads = (x @ weight.float()).view(1, 1, -1, 16)
    return flex_attention(heads, heads, heads, lambda score, b, h, i, j: score + (j - i) / 8)


def write():
    sizes = {0: torch.export.Dim("batch", max=8)}
    firesteel.save(
        Model(),
        FIRST,
        (torch.ones(3, 4, 32, 32),),
        {"tokens": torch.ones(3, 5, dtype=torch.int64)},
        dynamic_shapes=(sizes, sizes),
        options={"instruction_sets": ["avx2", "sse2", "neon"]},
    )
    args = torch.ones(2, 128), torch.ones(128, 128, dtype=torch.bfloat16)
    firesteel.save(attention, FIRST_ATTENTION, args, options={"instruction_sets": ["avx2"]})
