"""Lets the images that forward makes channels-last stay so until backward reads them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..context.job import FROM_A_CUT
from ..graph.editing import Inserter, bypass_aliases
from ..lowering.channels_last import turned_outputs

aten = torch.ops.aten


def receivers(forward: GraphModule, backward: GraphModule, first_saved: int) -> dict[int, Node]:
    """Just after partitioning: for each saved output of forward, backward's input."""
    results: Any = forward.graph.output_node().args[0]
    by_name = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = enumerate(results[first_saved:], first_saved)
    return {at: by_name[x.name] for at, x in saved if isinstance(x, Node) and x.name in by_name}


def keep_saved_images_turned(
    forward: GraphModule, backward: GraphModule, received: Mapping[int, Node]
) -> None:
    """Each graph gains a copy, which costs nothing, since both its sides lie channels-last."""
    if not forward.graph.find_nodes(op="call_function", target=aten.convolution.default):
        return
    bypass_aliases(forward.graph)
    bypass_aliases(backward.graph)
    output = forward.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    saved = {results[at]: at for at in received if results.count(results[at]) == 1}
    for node in turned_outputs(forward.graph, saved):
        insert, placeholder = Inserter(output, like=node), received[saved[node]]
        if node.target is aten.clone.default and FROM_A_CUT in (node.meta.get("custom") or ()):
            (kept,) = node.all_input_nodes
        else:
            kept = insert.call(aten.clone.default, node, memory_format=torch.channels_last)
        results[saved[node]] = kept
        if users := list(placeholder.users):
            traced = Inserter(min(users), like=placeholder).call_giving(
                placeholder.meta["val"],
                aten.clone.default,
                placeholder,
                memory_format=torch.contiguous_format,
            )
            for user in users:
                user.replace_input_with(placeholder, traced)
        placeholder.meta["val"] = kept.meta["val"]
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()
