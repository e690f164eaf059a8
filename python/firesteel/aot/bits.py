"""Keeps a dropout's mask for backward as one bit for each element."""

import operator

import torch
from torch.fx import Node

from .._compat.tensors.examples import example_size
from ..graph.editing import Inserter, arguments, example
from ..graph.strides import is_contiguous

aten = torch.ops.aten

# A smaller mask is not worth the kernel that packs it.
FEWEST_ELEMENTS = 1 << 16


def packing_dim(node: Node) -> int | None:
    """Choose the dim of a dropout's mask that gets eight times shorter. None for other nodes."""
    if node.target is not operator.getitem or node.args[1] != 1:
        return None
    if arguments(node)[0].target is not aten.native_dropout.default:
        return None
    mask = example(node)
    if mask.dtype is not torch.bool or not is_contiguous(mask):
        return None
    # The outermost, so that the runs which kernels take as vectors stay long.
    dims = (dim for dim, size in enumerate(mask.shape) if type(size) is int and size % 8 == 0)
    return next(dims, None) if example_size(mask.numel()) >= FEWEST_ELEMENTS else None


def packed(insert: Inserter, mask: Node, dim: int) -> Node:
    sizes, bit_dim = _sizes(insert, mask), _bit_dim(mask, dim)
    sizes[dim] = example(mask).size(dim) // 8
    sizes.insert(bit_dim, 8)
    ones = insert.cast(insert.call(aten.view.default, mask, sizes), torch.int32)
    bits = insert.call(aten.bitwise_left_shift.Tensor, ones, _places(insert, mask, bit_dim))
    total = insert.call(aten.sum.dim_IntList, bits, [bit_dim], dtype=torch.int32)
    return insert.cast(total, torch.uint8)


def unpacked(insert: Inserter, bits: Node, dim: int) -> Node:
    sizes, bit_dim = _sizes(insert, bits), _bit_dim(bits, dim)
    sizes[dim] = example(bits).size(dim) * 8
    words = insert.cast(insert.call(aten.unsqueeze.default, bits, bit_dim), torch.int32)
    words = insert.call(aten.bitwise_right_shift.Tensor, words, _places(insert, bits, bit_dim))
    mask = insert.call(aten.ne.Scalar, insert.call(aten.bitwise_and.Scalar, words, 1), 0)
    return insert.call(aten.view.default, mask, sizes)


def _sizes(insert: Inserter, node: Node) -> list[Node | int]:
    return [insert.size(node, dim) for dim in range(example(node).dim())]


def _bit_dim(node: Node, dim: int) -> int:
    """Place the dim that counts a byte's bits: neighbouring rows, or eighths of the one row."""
    return dim if dim == example(node).dim() - 1 else dim + 1


def _places(insert: Inserter, node: Node, bit_dim: int) -> Node:
    places = insert.call(aten.arange.default, 8, dtype=torch.int32, device=example(node).device)
    return insert.call(aten.view.default, places, [8, *[1] * (example(node).dim() - bit_dim)])
