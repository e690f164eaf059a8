"""Lays the weights of matmuls out as [out, in], and joins narrow matmuls that share an input."""

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._compat.tensors.examples import storage_of
from ...runtime import folds
from ..editing import Inserter, arguments, example
from .constants import Constants

aten = torch.ops.aten

# A matmul computes this many columns at a time. Wider ones are no quicker for being joined, and
# their weights would be held twice.
_NARROW = 16


def arrange_matmul_weights(graph: Graph, constants: Constants) -> None:
    groups: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if _is_linear(node, constants):
            x = example(node.args[-2])
            same_input = storage_of(x), str((x.shape, x.stride(), x.storage_offset(), x.dtype))
            joins = _gains_by_joining(node) and storage_of(x) not in constants.written
            groups.setdefault((node.target, same_input) if joins else node, []).append(node)
    for group in groups.values():
        if len(group) > 1:
            _join(group, constants)
        elif example(group[0].args[-1]).stride(0) != 1:
            group[0].update_arg(len(group[0].args) - 1, _joined_weight(group, constants))


def _is_linear(node: Node, constants: Constants) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    *biases, x, weight = arguments(node)
    return (
        x not in constants
        and constants.follows_weights(weight)
        and example(weight).dtype.is_floating_point
        and example(weight).size(0) > 1
        and all(b in constants and example(b).shape == example(weight).shape[1:] for b in biases)
    )


def _gains_by_joining(node: Node) -> bool:
    """Whether a matmul is narrow enough to join.

    Products of one row become kernels, which fuse as they are.
    """
    rows, columns = example(node).shape
    return columns < _NARROW and not statically_known_true(rows == 1)


def _joined_weight(group: list[Node], constants: Constants) -> Node:
    weights = [node.args[-1] for node in group]
    depth, dtype = example(weights[0]).size(0), example(weights[0]).dtype
    width = sum(example(weight).size(1) for weight in weights)
    insert = Inserter(group[-1])
    value = insert.example((depth, width), (1, depth), dtype)
    return constants.add(insert.call_giving(value, folds.joined_columns, weights))


def _join(group: list[Node], constants: Constants) -> None:
    """Replaces the matmuls by one.

    The joined weights stand after the matmul that uses them, until they leave the graph.
    """
    first = group[0]
    operands = [first.args[-2], _joined_weight(group, constants)]
    if first.target is aten.addmm.default:
        biases = Inserter(group[-1]).call(aten.cat.default, [node.args[0] for node in group])
        operands.insert(0, constants.add(biases))
    target = aten.addmm.default if len(operands) == 3 else aten.mm.default
    joined = Inserter(first).call(target, *operands)
    start = 0
    for node in group:
        insert, end = Inserter(node), start + example(node.args[-1]).size(1)
        columns = insert.call(aten.slice.Tensor, joined, 1, start, end)
        # The copy has the strides that readers expect. Kernels read through it.
        node.replace_all_uses_with(insert.contiguous_copy(columns))
        node.graph.erase_node(node)
        start = end
