"""torch's partitioner, and what its graphs say of their inputs and outputs."""

from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims import rng_prims
from torch.fx import GraphModule, map_arg

from .examples import example_size


def min_cut(joint: GraphModule, *args: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    """Forward and backward, with a `val` on every node that has a result."""
    forward, backward = min_cut_rematerialization_partition(joint, *args, **keywords)
    _describe_replayed_random_ops(forward.graph)
    _describe_replayed_random_ops(backward.graph)
    return forward, backward


def inputs_written_afterwards(forward: torch.fx.Graph) -> list[torch.fx.Node]:
    """The inputs whose new values the graph returns, for AOTAutograd's wrapper to copy in."""
    written = [
        output.mutated_input
        for output in forward.output_node().meta.get("desc") or ()
        if isinstance(output, InputMutationAOTOutput)
    ]
    return [n for n in forward.find_nodes(op="placeholder") if n.meta.get("desc") in written]


def _describe_replayed_random_ops(graph: torch.fx.Graph) -> None:
    """The partitioner wraps each random op that it recomputes, and leaves the wrapper no `meta`."""
    for node in graph.nodes:
        if "val" in node.meta:
            continue
        if node.target is rng_prims.run_and_save_rng_state:
            state, result = sorted(node.users, key=lambda getitem: getitem.args[1])
            _fix_size(state)
            node.meta = {**result.meta, "val": (state.meta["val"], result.meta["val"])}
        elif node.target in (rng_prims.run_with_rng_state, rng_prims.graphsafe_run_with_rng_state):
            if node.target is rng_prims.run_with_rng_state:
                _fix_size(node.args[0])
            args, kwargs = map_arg((node.args, node.kwargs), lambda input: input.meta["val"])
            # The state comes before the op, or else by name.
            op, *operands = args[1:] if node.target is rng_prims.run_with_rng_state else args
            options = {name: value for name, value in kwargs.items() if name != "rng_state"}
            node.meta["val"] = op(*operands, **options)


def _fix_size(state: Any) -> None:
    """A generator's state is given a symbolic size that no input defines, and that never varies."""
    example = state.meta["val"]
    state.meta["val"] = example.new_empty([example_size(size) for size in example.shape])
