"""Keeps a cross entropy's log-probabilities out of memory.

Forward reads only the one at each label. Backward computes them again from the logits, which are
often half as wide, and from two numbers for each row.
"""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node

from ..._compat.tensors.examples import example_size, storage_of
from ..editing import ALIASES, Inserter, arguments, erase_unused, example
from ..metadata import same_sizes
from .likelihoods import wide_type
from .rules import LIKELIHOOD_GRADIENTS, LIKELIHOODS, RESHAPES, TURNS

aten = torch.ops.aten

FEWEST_LOGITS = 1 << 20
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_PICKS = (*LIKELIHOODS, aten.gather.default, aten.index.Tensor)


def recompute_log_probabilities(
    graph: Graph, besides: Collection[Node] = (), always: bool = False
) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        readers = list(_readers(node))
        is_loss = any(reader.target in _PICKS for reader, _ in readers)
        is_large = example_size(example(node).numel()) >= FEWEST_LOGITS
        if (always or (is_loss and is_large)) and node not in besides and _suits(node):
            _rewrite(node, readers)


def _suits(node: Node) -> bool:
    logits, dim = example(node.args[0]), arguments(node)[1]
    return (
        storage_of(example(node)) is not None
        and logits.dim() > 1
        and example_size(logits.stride(dim)) == 1
        and example_size(logits.size(dim)) > 1
    )


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each user, behind any views and casts, and the argument that it is given."""
    for user in node.users:
        if user.target in (*ALIASES, *_VIEWS, aten._to_copy.default):
            yield from _readers(user)
        else:
            yield user, node


def _rewrite(node: Node, readers: list[tuple[Node, Node]]) -> None:
    insert, dtype = Inserter(node), example(node).dtype
    logits, dims = _uncopied(_unwidened(insert, arguments(node)[0])), [arguments(node)[1]]
    wide = insert.cast(logits, wide_type(dtype))
    peak = insert.call(aten.amax.default, wide, dims, True)
    shifted = insert.call(aten.sub.Tensor, wide, peak)
    total = insert.call(aten.sum.dim_IntList, insert.call(aten.exp.default, shifted), dims, True)
    log_total = insert.call(aten.log.default, total)
    result = insert.cast(insert.call(aten.sub.Tensor, shifted, log_total), dtype)
    aliases = {given for _, given in readers if _is_alias(given, node)}
    node.replace_all_uses_with(insert.laid_out_as(result, example(node)))

    # Whatever depends on a gradient stays in backward, so these are written to take one.
    for reader, given in readers:
        if reader.target is aten._log_softmax_backward_data.default and given in aliases:
            insert = Inserter(reader)
            like = insert.cast(arguments(reader)[0], wide_type(dtype))
            again = insert.call(aten.sub.Tensor, insert.call(aten.copy.default, like, logits), peak)
            again = insert.call(aten.sub.Tensor, again, log_total)
            reader.update_arg(1, insert.cast(again, dtype))
        elif reader.target in LIKELIHOOD_GRADIENTS:
            insert, shaped = Inserter(reader), logits if given in aliases else given
            sizes = [insert.size(shaped, dim) for dim in range(example(shaped).dim())]
            reader.update_arg(1, insert.call(aten.new_empty.default, reader.args[0], sizes))
    erase_unused([node])


def _is_alias(node: Node, original: Node) -> bool:
    while node.target in ALIASES:
        node = arguments(node)[0]
    return node is original


def _unwidened(insert: Inserter, node: Node) -> Node:
    """Give the same views of the tensor that was there before a cast to float32."""
    if _is_widening(node):
        return insert.laid_out_as(arguments(node)[0], example(node))
    if node.target not in (*RESHAPES, *TURNS, aten.slice.Tensor):
        return node
    source = _unwidened(insert, arguments(node)[0])
    if source is node.args[0]:
        return node
    return insert.call(node.target, source, *node.args[1:], **node.kwargs)


def _uncopied(logits: Node) -> Node:
    """Find the same tensor before it was copied."""
    found, node = logits, logits
    while node.target in (*_VIEWS, aten.clone.default):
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
