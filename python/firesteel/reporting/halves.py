"""What a forward graph saves, and what a backward graph computes again."""

from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from .._compat.aot.partition import is_from_forward, saved_positions
from .._compat.ops.operators import is_operator, operator_name
from ..context.job import SITE
from ..graph.editing import arguments
from ..graph.metadata import shares_storage


class Producer(NamedTuple):
    """The op that fills an output's memory."""

    op: str
    site: int | None  # The number of the block's operation that caused it.


class HalfFacts(NamedTuple):
    producers: dict[int, Producer]  # By output.
    saved: frozenset[int]  # The outputs that are saved for backward.
    recomputed: frozenset[str]  # The nodes that belong to forward, in a backward graph.


def facts_of(gm: GraphModule, role: str) -> HalfFacts:
    (returned,) = gm.graph.output_node().args
    outputs = returned if isinstance(returned, list | tuple) else [returned]
    producers = {
        at: _producer(node)
        for at, node in enumerate(outputs)
        if isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
    }
    nodes = gm.graph.nodes if role == "backward" else ()
    again = frozenset(
        node.name for node in nodes if is_operator(node.target) and is_from_forward(node)
    )
    return HalfFacts(producers, frozenset(saved_positions(gm.graph)), again)


def _producer(node: Node) -> Producer:
    site = (node.meta.get("custom") or {}).get(SITE)
    while node.args and isinstance(source := arguments(node)[0], Node):
        if "val" not in source.meta or not shares_storage(node, source):
            break
        node, site = source, (source.meta.get("custom") or {}).get(SITE, site)
    return Producer(operator_name(node.target), site)
