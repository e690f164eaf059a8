"""A second backward, for the usual call in which returned logits get no gradient."""

import copy

from torch.fx import GraphModule, map_arg

from .._compat.aot.partition import is_gradient_input
from ..graph.linear import NotLinear, copy_with, descendants
from ..graph.losses.training import SELDOM_GIVEN


def lean_backward(backward: GraphModule) -> tuple[GraphModule, int, tuple[int, ...]] | None:
    """Copy the graph without all that those gradients cause. It takes None in their place.

    Also returns a bit for each of those outputs, and the positions of their gradients.
    """
    if not any(x.meta.get(SELDOM_GIVEN) for x in backward.graph.find_nodes(op="placeholder")):
        return None
    graph = copy.deepcopy(backward.graph)
    inputs = graph.find_nodes(op="placeholder")
    absent = [x for x in inputs if x.meta.get(SELDOM_GIVEN)]
    try:
        stands_for = copy_with(sorted(descendants(absent) - {*absent}), dict.fromkeys(absent))
    except NotLinear:
        return None
    output = graph.output_node()
    output.args = map_arg(output.args, lambda x: stands_for.get(x, x))
    graph.eliminate_dead_code()
    if any(x.users for x in absent):
        return None
    bits = sum(1 << at for at, x in enumerate(filter(is_gradient_input, inputs)) if x in absent)
    for node in absent:
        node.meta["val"] = None
    return GraphModule(backward, graph), bits, tuple(map(inputs.index, absent))
