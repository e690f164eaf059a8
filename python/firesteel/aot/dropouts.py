"""Lets a dropout's result be computed again from its input and its mask."""

import torch
from torch.fx import Graph, Node

from ..graph.editing import Inserter, arguments, example

aten = torch.ops.aten


def results_from_masks(graph: Graph) -> dict[Node, Node]:
    """Replace each dropout's result by a formula that draws nothing. Give the new for the old."""
    replaced = {}
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        source, chance, is_on = arguments(node)
        parts = {user.args[1]: user for user in node.users}
        if len(parts) == len(node.users) == 2 and is_on is not False and type(chance) is float:
            result, mask = parts[0], parts[1]
            node.append(mask)
            insert, scale = Inserter(result), 1 / (1 - chance) if chance < 1 else 0.0
            again = insert.call(aten.native_dropout_backward.default, source, mask, scale)
            replaced[result] = insert.laid_out_as(again, example(result))
            result.replace_all_uses_with(replaced[result])
            graph.erase_node(result)
    return replaced
