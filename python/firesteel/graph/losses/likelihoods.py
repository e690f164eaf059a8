"""The parts of a negative log likelihood that span rows."""

import torch
from torch.fx import Node

from ..editing import Inserter, arguments, example

aten = torch.ops.aten

NO_REDUCTION, MEAN = 0, 1


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """Give the type that sums of this one are kept in."""
    return torch.promote_types(dtype, torch.float32)


def total_weight(insert: Inserter, likelihood: Node) -> Node:
    """Compute what a mean divides by from the labels alone, in a wide type."""
    scores, labels, weight, _, ignored = arguments(likelihood)
    dtype = wide_type(example(scores).dtype)
    labels = insert.cast(labels, torch.int64)
    counts = insert.call(aten.ne.Scalar, labels, ignored)
    if weight is None:
        return insert.cast(insert.call(aten.sum.default, counts), dtype)
    # The likelihood itself raises for a label that is out of range.
    classes = insert.call(aten.remainder.Scalar, labels, insert.size(weight, 0))
    shares = insert.call(aten.index.Tensor, weight, [classes])
    ignores = insert.call(aten.logical_not.default, counts)
    shares = insert.call(aten.masked_fill.Scalar, insert.cast(shares, dtype), ignores, 0)
    return insert.call(aten.sum.default, shares)


def detach_total_weight(likelihood: Node) -> None:
    """Let the readers of the total weight do without the scores."""
    for second in [user for user in likelihood.users if user.args[1] == 1]:
        insert = Inserter(likelihood)
        total = insert.cast(total_weight(insert, likelihood), example(second).dtype)
        second.replace_all_uses_with(total)
        second.graph.erase_node(second)
