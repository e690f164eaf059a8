"""Gives convolutions and matmuls their weights as their kernels would pack them at each call."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from ..._compat.ops.onednn import PACKED, packed_weight
from ..._compat.tensors.examples import example_size
from ...ir.target import Packing
from ...runtime import folds, pages
from ..editing import Inserter, arguments, example
from .constants import Constants

aten = torch.ops.aten

# A second copy of a larger one is too dear for what it gains. A head that is tied to an embedding
# needs both forms, and each process that loads a saved model would hold the packed one.
LARGEST_MATRIX_BYTES = 32 << 20


def pack_weights(packable: Mapping[Node, Packing], constants: Constants) -> None:
    made: dict[Node, Node] = {}
    for node, packing in sorted(packable.items()):
        is_convolution = node.target is aten.convolution.default
        position = 1 if is_convolution else len(node.args) - 1
        weight = arguments(node)[position]
        if node in constants or not constants.follows_weights(weight):
            continue
        if not _gains(weight, is_convolution):
            continue
        if isinstance(packing, str):
            node.update_arg(position, _for_onednn(node, constants))
            continue
        if weight not in made:
            insert = Inserter(max(node, weight.next))  # Joined weights stand after their matmul.
            filters = weight if is_convolution else constants.add(_transposed(insert, weight))
            made[weight] = constants.add(_panels(insert, filters, packing))
        insert = Inserter(node)
        copy = _from_panels(insert, made[weight], example(weight).size(1 - is_convolution))
        node.update_arg(position, copy if is_convolution else _transposed(insert, copy))


def _gains(weight: Node, is_convolution: bool) -> bool:
    if not is_convolution:
        # A checksum of the weight at every call would take longer than packing it does.
        matrix = example(weight)
        is_small = example_size(matrix.numel()) * matrix.itemsize <= LARGEST_MATRIX_BYTES
        return matrix.size(0) > 1 and is_small and pages.can_watch()
    _, channels, *window = example(weight).shape
    # A depthwise weight is too small for its layout to matter. That of a 1 x 1 window gains too
    # little to be held twice for it.
    return channels > 1 and (window != [1, 1] or weight.op != "placeholder")


def _transposed(insert: Inserter, matrix: Node) -> Node:
    return insert.call(aten.t.default, matrix)


def _for_onednn(node: Node, constants: Constants) -> Node:
    x, weight, _, stride, padding, dilation, _, _, groups = arguments(node)
    insert, like = Inserter(node), example(weight)
    value = insert.example(like.shape, like.stride(), like.dtype)
    settings = stride, padding, dilation, groups, [*map(example_size, example(x).shape)]
    packed = insert.call_giving(value, packed_weight, weight, *settings)
    packed.meta[PACKED] = True
    return constants.add(packed)


def _panels(insert: Inserter, filters: Node, width: int) -> Node:
    count, channels, *window = example(filters).shape
    value = _fresh(insert, [-(-count // width), *window, channels, width])
    return insert.call_giving(value, folds.panels, filters, width)


def _from_panels(insert: Inserter, panels: Node, count: int) -> Node:
    """Has the graph copy the filters back. The kernel reads through that copy."""

    def copy(node: Node) -> Node:
        value, layout = _fresh(insert, example(node).shape), torch.contiguous_format
        return insert.call_giving(value, aten.clone.default, node, memory_format=layout)

    last = example(panels).dim() - 1
    turned = insert.call(aten.permute.default, panels, [0, last, last - 1, *range(1, last - 1)])
    groups, width, *terms = example(turned).shape
    filters = insert.call(aten.view.default, copy(turned), [groups * width, *terms])
    if groups * width == count:
        return filters
    return copy(insert.call(aten.slice.Tensor, filters, 0, 0, count))


def _fresh(insert: Inserter, sizes: Sequence[int]) -> torch.Tensor:
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    return insert.example(sizes, strides, torch.float32)
