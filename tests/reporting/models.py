"""A small stack of layers, and where its lines are."""

import inspect

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 16, bias=False)
        self.act = nn.Tanh()
        self.down = nn.Linear(16, 8, bias=False)

    def forward(self, x):
        hidden = self.up(x)
        hidden = self.act(hidden)
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self, depth=3, layer=Layer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)
