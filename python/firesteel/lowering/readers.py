"""What becomes of a node's result, for the lowerings that have more than one form."""

import operator
from collections.abc import Collection, Iterator

import torch
from torch.fx import Node

from .._compat.ops.operators import is_operator

_UNTAGGED_LOOPS = frozenset(
    {"_to_copy", "convert_element_type", "cat", "sum", "mean", "_softmax", "_log_softmax"}
)
_CONTRACTIONS = frozenset({"convolution", "mm", "addmm", "bmm", "baddbmm"})
_LONGEST_EPILOGUE = 8
_BY_ADDRESS = frozenset({"as_strided", "as_strided_copy", "as_strided_scatter"})
# Like a view, each gives its result the storage layout of its first argument.
_LAYOUT_KEEPERS = frozenset({"slice_scatter", "select_scatter", "diagonal_scatter", "copy"})


def feeds_only_kernels(node: Node) -> bool:
    """Whether it is likely to fuse into all its readers, and so never be stored."""
    return all(
        is_operator(reader.target)
        and (torch.Tag.pointwise in reader.target.tags or _name(reader) in _UNTAGGED_LOOPS)
        for reader in _readers(node)
        if not _is_view(reader) and not _name(reader).startswith("sym_")
    )


def feeds_no_kernel(node: Node) -> bool:
    """Whether it only goes to the caller and to contractions, and so is certain to be stored."""
    readers = (reader for reader in _readers(node) if not _is_view(reader))
    return all(reader.op == "output" or _name(reader) in _CONTRACTIONS for reader in readers)


def follows_contraction(node: Node) -> bool:
    """Whether it may be computed inside a matmul or a convolution, as their epilogue."""
    for _ in range(_LONGEST_EPILOGUE):
        if _name(node) in _CONTRACTIONS:
            return True
        is_pointwise = is_operator(node.target) and torch.Tag.pointwise in node.target.tags
        is_light = is_pointwise or _is_view(node) or "batch_norm" in _name(node)
        if not is_light or not node.all_input_nodes:
            break
        node = node.all_input_nodes[0]
    return False


def is_read_by_address(node: Node) -> bool:
    """Whether an op may look at the storage around its elements."""
    return any(_name(reader) in _BY_ADDRESS for reader in _readers(node, _LAYOUT_KEEPERS))


def _readers(node: Node, through: Collection[str] = ()) -> Iterator[Node]:
    """Yields its users, and those of its views."""
    seen, waiting = {node}, [node]
    while waiting:
        for user in waiting.pop().users:
            if user not in seen:
                seen.add(user)
                yield user
                if _is_view(user) or _name(user) in through:
                    waiting.append(user)


def _is_view(node: Node) -> bool:
    if is_operator(node.target):
        return node.target.is_view or _name(node) == "_unsafe_view"
    return node.target is operator.getitem


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if is_operator(node.target) else ""
