"""Gives convolutions their weights in the layout that their kernel would make at each call."""

import math
from collections.abc import Mapping

import torch
from torch.fx import Node

from ..._compat.ops.onednn import PACKED, packed_weight
from ..._compat.tensors.examples import example_size
from ...ir.target import Packing
from ...runtime import folds
from ..editing import Inserter, arguments, example
from .constants import Constants

aten = torch.ops.aten


def pack_convolution_weights(convolutions: Mapping[Node, Packing], constants: Constants) -> None:
    for node, packing in convolutions.items():
        weight = arguments(node)[1]
        if node in constants or not constants.follows_weights(weight):
            continue
        _, channels, *window = example(weight).shape
        # A depthwise weight is too small for its layout to matter. That of a 1 x 1 window gains
        # too little to be held twice for it.
        if channels > 1 and (window != [1, 1] or weight.op != "placeholder"):
            is_onednn = isinstance(packing, str)
            node.update_arg(
                1,
                _for_onednn(node, constants)
                if is_onednn
                else _in_panels(node, int(packing), constants),
            )


def _for_onednn(node: Node, constants: Constants) -> Node:
    x, weight, _, stride, padding, dilation, _, _, groups = arguments(node)
    insert, like = Inserter(node), example(weight)
    value = insert.example(like.shape, like.stride(), like.dtype)
    settings = stride, padding, dilation, groups, [*map(example_size, example(x).shape)]
    packed = insert.call_giving(value, packed_weight, weight, *settings)
    packed.meta[PACKED] = True
    return constants.add(packed)


def _in_panels(node: Node, width: int, constants: Constants) -> Node:
    """Has the graph copy the weight back from panels. The kernel reads through that copy."""
    insert, weight = Inserter(node), arguments(node)[1]
    filters, channels, *window = sizes = list(example(weight).shape)

    def fresh(sizes: list[int]) -> torch.Tensor:
        strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
        return insert.example(sizes, strides, example(weight).dtype)

    value = fresh([filters // width, *window, channels, width])
    panels = constants.add(insert.call_giving(value, folds.panels, weight, width))
    turned = insert.call(aten.permute.default, panels, [0, 4, 3, 1, 2])
    value = fresh([filters // width, width, channels, *window])
    copy = insert.call_giving(
        value, aten.clone.default, turned, memory_format=torch.contiguous_format
    )
    return insert.call(aten.view.default, copy, sizes)
