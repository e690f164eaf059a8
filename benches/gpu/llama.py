"""The benchmark's Llama in plain PyTorch, for a machine without transformers."""

import torch
from torch import nn
from torch.nn import functional as F

from ..harness.fused import rotary
from ..harness.models import TOKENS

_WORDS, _WIDTH, _HIDDEN, _HEADS = 1024, 256, 688, 4


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(_WIDTH, 1e-6) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(_WIDTH, _WIDTH, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(_WIDTH, _HIDDEN, False) for _ in range(2))
        self.down = nn.Linear(_HIDDEN, _WIDTH, False)

    def forward(self, x, cos, sin):
        normal = self.norms[0](x)
        q, k, v = (
            project(normal).unflatten(-1, (_HEADS, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(
            rotary(q, cos, sin), rotary(k, cos, sin), v, is_causal=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normal = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(_WORDS, _WIDTH), nn.Linear(_WIDTH, _WORDS, False)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.norm = nn.RMSNorm(_WIDTH, 1e-6)
        rates = 10000 ** -torch.arange(0, 1, 2 * _HEADS / _WIDTH)
        self.register_buffer("angles", torch.arange(TOKENS)[:, None] * rates.repeat(2))

    def forward(self, tokens):
        x, cos, sin = self.embed(tokens), self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


def build(depth: int = 32) -> tuple[nn.Module, torch.Tensor]:
    return Llama(depth), torch.randint(_WORDS, (1, TOKENS))
