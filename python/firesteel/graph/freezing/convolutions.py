"""Gives oneDNN's convolutions their weights in its own layout, which it would make at each call."""

from collections.abc import Iterable

from torch.fx import Node

from ..._compat.ops.onednn import PACKED, packed_weight
from ..._compat.tensors.examples import example_size
from ..editing import Inserter, arguments, example
from .constants import Constants


def pack_convolution_weights(convolutions: Iterable[Node], constants: Constants) -> None:
    for node in convolutions:
        x, weight, _, stride, padding, dilation, _, _, groups = arguments(node)
        if node in constants or not constants.follows_weights(weight):
            continue
        like = example(weight)
        # A depthwise weight is too small for its layout to matter.
        if like.size(1) > 1:
            insert = Inserter(node)
            value = insert.example(like.shape, like.stride(), like.dtype)
            settings = stride, padding, dilation, groups, [*map(example_size, example(x).shape)]
            packed = insert.call_giving(value, packed_weight, weight, *settings)
            packed.meta[PACKED] = True
            node.update_arg(1, constants.add(packed))
