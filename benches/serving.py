"""Models that are served on CPUs: `python -m benches quick --models benches.serving:mobilenet`."""

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

WIDTH, LENGTH = 2048, 4096


class Int8Linear(nn.Module):
    """A linear layer with a scale for each output, as weight-only quantisation makes it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.levels = nn.Buffer(torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8))
        self.scales = nn.Buffer(torch.full([outputs], inputs**-0.5 / 128))

    def forward(self, x):
        return x @ self.levels.t().to(x.dtype) * self.scales


class WindowAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mask = create_block_mask(_in_window, None, None, LENGTH, LENGTH, "cpu")

    def forward(self, query, key, value):
        return flex_attention(query, key, value, block_mask=self.mask)


def _in_window(batch, head, row, column):
    return (row >= column) & (row - column < 128)


def _mlp(linear):
    return nn.Sequential(linear(WIDTH, 2 * WIDTH), nn.GELU(), linear(2 * WIDTH, WIDTH))


def mobilenet():
    import timm

    return timm.create_model("mobilenetv3_large_100"), torch.randn(1, 3, 224, 224)


def int8_batch_of_4():
    return _mlp(Int8Linear), torch.randn(4, WIDTH)


def bfloat16_prompt():
    return _mlp(nn.Linear).bfloat16(), torch.randn(128, WIDTH, dtype=torch.bfloat16)


def window_attention():
    return WindowAttention(), torch.randn(3, 1, 4, LENGTH, 64).unbind()
