"""Small functions that a compiler should turn into one kernel, or a few."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

MATRIX, ROW = (2048, 1024), (1024,)
LARGE = (16384, 2048)  # Larger than the last-level cache.
IMAGES, CHANNELS = (16, 64, 56, 56), (64,)


@dataclass(frozen=True)
class Fused:
    function: Callable[..., torch.Tensor]
    shapes: tuple[tuple[int, ...], ...]
    core: bool = False  # One of those that every transformer runs.
    backward: bool = False
    dtype: torch.dtype = torch.float32
    random: bool = False  # Then only the spread of its result can be compared.


def swiglu(gate, up):
    return F.silu(gate) * up


def gelu_with_bias(x, bias):
    return F.gelu(x + bias)


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, residual, weight, bias):
    return F.layer_norm(x + residual, weight.shape, weight, bias)


def rms_norm(x, residual, weight):
    x = x + residual
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def rotary(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def complex_rotary(x, turns):
    return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(turns))


def causal_softmax(scores):
    at = torch.arange(scores.shape[-1])
    return (scores * 0.125).masked_fill(at > at[:, None], -torch.inf).softmax(-1)


def cross_entropy(logits):
    return F.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1])


def batch_norm_relu(x, mean, deviation, weight, bias):
    return F.batch_norm(x, mean, deviation.square(), weight, bias).relu()


def adam(weight, gradient, mean, deviation):
    variance = 0.999 * deviation.square() + 0.001 * gradient.square()
    return weight - 1e-3 * (0.9 * mean + 0.1 * gradient) / (variance.sqrt() + 1e-8)


_CORE = {
    "SwiGLU": (swiglu, (MATRIX, MATRIX)),
    "GELU with bias": (gelu_with_bias, (MATRIX, ROW)),
    "softmax": (softmax, (MATRIX,)),
    "LayerNorm with residual": (layer_norm, (MATRIX, MATRIX, ROW, ROW)),
    "RMSNorm with residual": (rms_norm, (MATRIX, MATRIX, ROW)),
}

KERNELS = {
    **{name: Fused(*kernel, core=True) for name, kernel in _CORE.items()},
    **{
        f"{name}, forward and backward": Fused(*kernel, core=True, backward=True)
        for name, kernel in _CORE.items()
    },
    "tanh GELU": Fused(lambda x: F.gelu(x, approximate="tanh"), (MATRIX,)),
    "SwiGLU in bfloat16": Fused(swiglu, (MATRIX, MATRIX), dtype=torch.bfloat16),
    "rotary embedding": Fused(rotary, ((4, 16, 512, 64), (512, 64), (512, 64))),
    "complex rotary embedding": Fused(complex_rotary, ((4, 16, 512, 32, 2), (512, 32, 2))),
    "causal softmax": Fused(causal_softmax, ((8, 512, 512),)),
    "cross entropy": Fused(cross_entropy, ((256, 8192),)),
    "batch norm and ReLU": Fused(batch_norm_relu, (IMAGES, *[CHANNELS] * 4)),
    "ReLU and max pool": Fused(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), (IMAGES,)),
    "Adam update": Fused(adam, (MATRIX,) * 4),
    "transposed add": Fused(lambda x, y: x + y.T, (MATRIX, MATRIX[::-1])),
    "column sums": Fused(lambda x, y: (x * y).sum(0), (MATRIX, MATRIX)),
    "large multiply-add": Fused(lambda x, y: x * 2 + y, (LARGE, LARGE)),
    "large sum of squares": Fused(lambda x: x.square().sum(), (LARGE,)),
}
