"""Gets a value back from a rearrangement of it, which a pass has had forward save in its place."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ...graph.editing import Inserter
from ..saved import Shrinking

aten = torch.ops.aten

# Each takes the same arguments as the op that undoes it.
_INVERSES: dict[object, object] = {
    aten.transpose.int: aten.transpose.int,
    aten.unsqueeze.default: aten.squeeze.dim,
    aten.clone.default: aten.clone.default,
}
Calls = Sequence[tuple[Any, ...]]


def is_turn(node: Node) -> bool:
    return node.target in _INVERSES


def turned_by(turns: Sequence[Node]) -> Shrinking:
    """Describe a chain of such nodes, which is given from its end."""
    done = [(x.target, *x.args[1:]) for x in reversed(turns)]
    undone = [(_INVERSES[x.target], *x.args[1:]) for x in turns]
    return Shrinking(partial(_apply, done), partial(_apply, undone))


def _apply(calls: Calls, insert: Inserter, node: Node) -> Node:
    for op, *arguments in calls:
        node = insert.call(op, node, *arguments)
    return node
