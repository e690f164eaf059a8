"""Splitting the joint graph into a forward and a backward that recomputes what is cheap."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.examples import storage_of
from .._compat.partition import inputs_written_afterwards, min_cut
from ..graph.fake_update import FakeUpdater
from ..graph.strides import copy_with_strides
from .saved import shrink_saved_tensors


def partition(
    joint: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **keywords: Any
) -> tuple[GraphModule, GraphModule]:
    forward, backward = min_cut(joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, **keywords)
    _save_copies_of_overwritten_inputs(forward, backward.graph, num_fwd_outputs)
    shrink_saved_tensors(forward, backward, num_fwd_outputs)
    return forward, backward


def _save_copies_of_overwritten_inputs(
    forward: GraphModule, backward: Graph, first_saved: int
) -> None:
    """The partitioner may save an input that forward then overwrites, to recompute from it.

    Backward would read the new value, and with a write inside the graph nothing would notice.
    """
    written = [*_write_targets(forward.graph), *inputs_written_afterwards(forward.graph)]
    # What backward writes to in turn has to stay the caller's tensor.
    stale = _storages(written) - _storages(_write_targets(backward))
    if not stale:
        return
    updater = FakeUpdater(forward)
    output = forward.graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    last_input = forward.graph.find_nodes(op="placeholder")[-1]
    for position, node in enumerate(results[first_saved:], first_saved):
        if isinstance(node, Node) and storage_of(node.meta.get("val")) in stale:
            with forward.graph.inserting_after(last_input if node.op == "placeholder" else node):
                results[position] = copy_with_strides(node)
    output.args = (tuple(results),)
    updater.update()
    forward.recompile()


def _write_targets(graph: Graph) -> list[Any]:
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [write.args[0] for write in writes]


def _storages(nodes: list[Node]) -> set[int | None]:
    return {storage_of(node.meta.get("val")) for node in nodes} - {None}
