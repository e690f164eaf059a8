"""Keeps a cross entropy's log-probabilities out of memory.

Forward reads only the one at each label. Backward computes them again from the logits, which are
often half as wide, and from two numbers for each row.
"""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ..._compat.tensors.examples import example_size, storage_of
from ...ir.target import Targets
from ..editing import ALIASES, Inserter, arguments, erase_unused, example
from ..metadata import same_sizes

aten = torch.ops.aten

FEWEST_LOGITS = 1 << 20
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def recompute_log_probabilities(graph: Graph, targets: Targets) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        readers = list(_readers(node))
        is_loss = any(reader.target is aten.nll_loss_forward.default for reader, _ in readers)
        if is_loss and _suits(node, targets):
            _rewrite(node, readers)


def _suits(node: Node, targets: Targets) -> bool:
    result, logits = example(node), example(node.args[0])
    return (
        storage_of(result) is not None
        and targets(result.device).recomputes_log_probabilities
        and result.dtype is not torch.float64
        and result.dim() == 2
        and node.args[1] in (1, -1)
        and example_size(logits.stride(1)) == 1
        and example_size(result.numel()) >= FEWEST_LOGITS
    )


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each user, behind any aliases and casts, and the argument that it is given."""
    for user in node.users:
        if user.target in (*ALIASES, aten._to_copy.default):
            yield from _readers(user)
        else:
            yield user, node


def _rewrite(node: Node, readers: list[tuple[Node, Node]]) -> None:
    insert, dtype = Inserter(node), example(node).dtype
    logits = _narrowest(arguments(node)[0])
    wide = _cast(insert, logits, torch.float32)
    peak = insert.call(aten.amax.default, wide, [1], True)
    shifted = insert.call(aten.sub.Tensor, wide, peak)
    total = insert.call(aten.sum.dim_IntList, insert.call(aten.exp.default, shifted), [1], True)
    log_total = insert.call(aten.log.default, total)
    node.replace_all_uses_with(
        _cast(insert, insert.call(aten.sub.Tensor, shifted, log_total), dtype)
    )

    # Whatever depends on a gradient stays in backward, so these are written to take one.
    for reader, given in readers:
        if reader.target is aten._log_softmax_backward_data.default and _is_alias(given, node):
            insert = Inserter(reader)
            like = _cast(insert, arguments(reader)[0], torch.float32)
            again = insert.call(aten.sub.Tensor, insert.call(aten.copy.default, like, logits), peak)
            again = insert.call(aten.sub.Tensor, again, log_total)
            reader.update_arg(1, _cast(insert, again, dtype))
        elif reader.target is aten.nll_loss_backward.default:
            insert = Inserter(reader)
            sizes = [_size(insert, logits, dim) for dim in range(2)]
            reader.update_arg(1, insert.call(aten.new_empty.default, reader.args[0], sizes))
    erase_unused([node])


def _is_alias(node: Node, original: Node) -> bool:
    return storage_of(example(node)) == storage_of(example(original))


def _size(insert: Inserter, node: Node, dim: int) -> Node | int:
    size = example(node).size(dim)
    return size if type(size) is int else insert.call(aten.sym_size.int, node, dim)


def _cast(insert: Inserter, node: Node, dtype: torch.dtype) -> Node:
    is_there = example(node).dtype is dtype
    return node if is_there else insert.call(aten._to_copy.default, node, dtype=dtype)


def _narrowest(logits: Node) -> Node:
    """The same matrix, before it was widened or copied."""
    found, node = logits, logits
    while node.target in (*_RESHAPES, aten.clone.default) or _is_widening(node):
        node = arguments(node)[0]
        if same_sizes(example(node).shape, example(logits).shape):
            found = node
    return found


def _is_widening(node: Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    source, result = example(node.args[0]), example(node)
    is_narrow = source.dtype in (torch.bfloat16, torch.float16)
    return is_narrow and result.dtype is torch.float32 and source.device == result.device
