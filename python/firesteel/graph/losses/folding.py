"""Writes a head that was traced as a batch of matmuls, as by `einsum`, as one matmul."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._compat.tensors.examples import example_size, storage_of
from ..editing import Inserter, arguments, example
from ..strides import is_contiguous
from .rows import is_one

aten = torch.ops.aten

_IN_A_LOSS = (aten._log_softmax.default, aten.logsumexp.default)


def fold_batches(graph: Graph, fewest_logits: int) -> None:
    """Fold those that have one matrix for all the batch, and take or give as much as the logits."""
    losses = [x for op in _IN_A_LOSS for x in graph.find_nodes(op="call_function", target=op)]
    sizes = [example_size(example(x.args[0]).numel()) for x in losses]
    if max(sizes, default=0) < fewest_logits:
        return
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        tensors = [example(x) for x in (node, *arguments(node))]
        if any(storage_of(x) is None for x in tensors):
            continue
        right = tensors[-1]
        is_shared = is_one(right.size(0)) or statically_known_true(right.stride(0) == 0)
        if is_shared and max(example_size(x.numel()) for x in tensors) >= max(sizes):
            _fold(node)


def _fold(node: Node) -> None:
    insert, (left, right) = Inserter(node), arguments(node)
    sizes = [insert.size(left, 0), insert.size(left, 1), insert.size(right, 2)]
    if is_one(example(left).size(0)):
        left, right = (insert.call(aten.squeeze.dim, x, 0) for x in (left, right))
    else:
        left = left if is_contiguous(example(left)) else insert.contiguous_copy(left)
        left = insert.call(aten.view.default, left, [-1, insert.size(right, 1)])
        right = insert.call(aten.select.int, right, 0, 0)
    product = insert.call(aten.view.default, insert.call(aten.mm.default, left, right), sizes)
    node.replace_all_uses_with(insert.laid_out_as(product, example(node)))
    node.graph.erase_node(node)
