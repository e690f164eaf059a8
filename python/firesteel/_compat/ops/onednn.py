"""oneDNN's convolution in two dims, with a weight that is already in the layout it works in."""

from collections.abc import Sequence
from typing import Any

import torch

# In a node's `meta`: that it is such a weight. Its example has the shape, but not the layout.
PACKED = "firesteel_packed"


def is_enabled() -> bool:
    return torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


def packed_weight(
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_size: Sequence[int],
) -> torch.Tensor:
    """Lay a weight out for oneDNN. It serves any input, and is quickest for `input_size`."""
    pack = torch.ops.mkldnn._reorder_convolution_weight
    padding, stride, dilation = ([each[0], each[-1]] for each in (padding, stride, dilation))
    return pack(weight.contiguous(), padding, stride, dilation, groups, input_size)


def convolution_call(
    x: object,
    weight: object,
    bias: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> tuple[Any, ...]:
    """List the operator and then its arguments. It takes and gives channels-last images."""
    settings = [*padding], [*stride], [*dilation], groups
    return (
        torch.ops.mkldnn._convolution_pointwise.default,
        x,
        weight,
        bias,
        *settings,
        "none",
        [],
        "",
    )
