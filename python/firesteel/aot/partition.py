"""Splitting the joint graph into a forward and a backward that recomputes what is cheap."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.aot.partition import inputs_written_afterwards, min_cut, runs_in_eagers_backward
from .._compat.tensors.examples import storage_of
from ..graph.fake_update import FakeUpdater
from ..graph.metadata import storages_of
from ..graph.passes import run_joint_passes
from ..graph.strides import copy_with_strides
from ..ir.target import Targets
from .saved import shrink_saved_tensors
from .saved_images import keep_saved_images_turned, receivers


def partition(
    joint: GraphModule,
    joint_inputs: Any,
    *,
    num_fwd_outputs: int,
    targets: Targets,
    **keywords: Any,
) -> tuple[GraphModule, GraphModule]:
    needed = _saved_by_eager(joint.graph)
    run_joint_passes(joint.graph, targets)
    costly = {x for x in joint.graph.find_nodes(op="placeholder") if _storages([x]) - needed}
    forward, backward = min_cut(
        joint, joint_inputs, costly, num_fwd_outputs=num_fwd_outputs, **keywords
    )
    received = receivers(forward, backward, num_fwd_outputs)
    changeable = _overwritten(forward.graph) | (
        _held_by_caller(forward.graph, num_fwd_outputs) - needed - _addressed(backward.graph)
    )
    # What backward writes to in turn has to stay the caller's tensor.
    stale = changeable - _storages(_write_targets(backward.graph))
    _save_copies(forward, stale, num_fwd_outputs)
    shrink_saved_tensors(forward, backward, num_fwd_outputs)
    keep_saved_images_turned(forward, backward, received)
    return forward, backward


def _saved_by_eager(joint: Graph) -> set[int | None]:
    """The caller may write to anything else between forward and backward."""
    readers = [
        node
        for node in joint.nodes
        if node.op == "call_function"
        and runs_in_eagers_backward(node)
        and not isinstance(node.meta.get("val"), torch.SymInt)
    ]
    return _storages([source for node in readers for source in node.all_input_nodes])


def _overwritten(forward: Graph) -> set[int | None]:
    return _storages([*_write_targets(forward), *inputs_written_afterwards(forward)])


def _held_by_caller(forward: Graph, first_saved: int) -> set[int | None]:
    results: Any = forward.output_node().args[0]
    returned = [node for node in results[:first_saved] if isinstance(node, Node)]
    return _storages([*forward.find_nodes(op="placeholder"), *returned])


def _addressed(backward: Graph) -> set[int | None]:
    """These may be read outside a tensor's own elements, which is all that a copy holds."""
    views = backward.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    return _storages(views)


def _save_copies(forward: GraphModule, stale: set[int | None], first_saved: int) -> None:
    """The partitioner saves whatever is cheapest to recompute from, even if that may change.

    Backward would then raise or, after a write that autograd does not count, read the new value.
    """
    output = forward.graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    copied = {
        position: node
        for position, node in enumerate(results[first_saved:], first_saved)
        if isinstance(node, Node) and storage_of(node.meta.get("val")) in stale
    }
    if not copied:
        return
    updater = FakeUpdater(forward)
    last_input = forward.graph.find_nodes(op="placeholder")[-1]
    for position, node in copied.items():
        with forward.graph.inserting_after(last_input if node.op == "placeholder" else node):
            results[position] = copy_with_strides(node)
    output.args = (tuple(results),)
    updater.update()
    forward.recompile()


def _write_targets(graph: Graph) -> list[Any]:
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [write.args[0] for write in writes]


def _storages(nodes: list[Node]) -> set[int | None]:
    return set(storages_of([node.meta.get("val") for node in nodes])) - {None}
