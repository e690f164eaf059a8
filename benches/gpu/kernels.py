"""The memory-bound kernels that are timed on a GPU, several times the size of an H100's cache."""

from dataclasses import replace

import torch
from torch.nn import functional as F

from ..harness import fused
from ..harness.fused import Fused

_MATRIX, _ROW = (32768, 4096), (4096,)
_IMAGES, _CHANNELS = (256, 64, 112, 112), (64,)
_LOGITS = (4096, 50257)


def _half(function, *shapes, **settings) -> Fused:
    return Fused(function, shapes, dtype=torch.bfloat16, **settings)


def _dropout_add_norm(x, residual):
    return F.layer_norm(F.dropout(x, 0.1) + residual, x.shape[-1:])


def _loss(logits):
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits.float(), labels)


_LAYERS = {
    "SwiGLU": _half(fused.swiglu, _MATRIX, _MATRIX),
    "GELU with bias": _half(fused.gelu_with_bias, _MATRIX, _ROW),
    "softmax": _half(fused.softmax, _MATRIX),
    "LayerNorm with residual": _half(fused.layer_norm, _MATRIX, _MATRIX, _ROW, _ROW),
    "RMSNorm with residual": _half(fused.rms_norm, _MATRIX, _MATRIX, _ROW),
    "cross entropy over 50,257": _half(_loss, _LOGITS),
}
_KERNELS = {
    **_LAYERS,
    **{f"{name}, forward and backward": replace(k, backward=True) for name, k in _LAYERS.items()},
    "multiply-add in float32": Fused(lambda x, y: x * 2 + y, (_MATRIX, _MATRIX)),
    "tanh GELU": _half(lambda x: F.gelu(x, approximate="tanh"), _MATRIX),
    "dropout, add and LayerNorm": _half(_dropout_add_norm, _MATRIX, _MATRIX, random=True),
    "log softmax over 50,257": _half(lambda x: x.log_softmax(-1), _LOGITS),
    "softmax of one row": Fused(fused.softmax, ((1 << 26,),)),
    "cumsum of one row": Fused(lambda x: x.cumsum(0), ((1 << 26,),)),
    "cumsum down columns": Fused(lambda x: x.cumsum(0), ((1 << 20, 64),)),
    "rotary embedding": _half(fused.rotary, (16, 32, 2048, 128), (2048, 128), (2048, 128)),
    "batch norm and ReLU": _half(fused.batch_norm_relu, _IMAGES, *[_CHANNELS] * 4),
    "ReLU and max pool": _half(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), _IMAGES),
    "Adam update": Fused(fused.adam, ((16384, 4096),) * 4),
    "transposed add": _half(lambda x, y: x + y.T, _MATRIX, _MATRIX[::-1]),
    "column sums": _half(lambda x, y: (x * y).sum(0), _MATRIX, _MATRIX),
    "sum of squares": Fused(lambda x: x.square().sum(), (_MATRIX,)),
    "one row by a matrix": _half(lambda x, weight: x @ weight.T, (1, 4096), _MATRIX),
}


def sized_for(device: str) -> dict[str, Fused]:
    """On the CPU, for a rehearsal, they are tiny."""
    if device != "cpu":
        return _KERNELS
    return {
        name: replace(k, shapes=tuple(tuple(min(n, 8) for n in shape) for shape in k.shapes))
        for name, k in _KERNELS.items()
    }
