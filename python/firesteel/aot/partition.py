"""Splitting the joint graph into a forward and a backward that recomputes what is cheap."""

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.aot.partition import (
    Halves,
    inputs_written_afterwards,
    lasting_inputs,
    min_cut,
    runs_in_eagers_backward,
)
from .._compat.tensors.examples import storage_of
from ..graph.editing import arguments
from ..graph.fake_update import FakeUpdater
from ..graph.metadata import storages_of
from ..graph.passes import run_joint_passes
from ..graph.strides import copy_with_strides
from ..ir.target import Targets
from .cheap_maps import join_gradients, without_cheap_maps
from .derivatives.formulas import without_formulas
from .derivatives.noting import Notes
from .dropouts import results_from_masks
from .keeping.survey import Survey
from .saved import shrink_saved_tensors
from .saved_images import keep_saved_images_turned, receivers


def partition(
    joint: GraphModule,
    joint_inputs: object,
    *,
    num_fwd_outputs: int,
    targets: Targets,
    notes: Notes,
    survey: Survey | None = None,
    **keywords: object,
) -> tuple[GraphModule, GraphModule]:
    """Split a joint graph. Under a budget, `survey` chooses the cut and takes note of it."""
    needed = _saved_by_eager(joint.graph)
    notes.read_joint(joint.graph)
    run_joint_passes(joint.graph, targets)
    lasting = lasting_inputs(joint.graph, keywords)
    if survey is not None:
        notes.read_replacements(results_from_masks(joint.graph))

    def revise(halves: Halves, saved: list[Node]) -> list[Node]:
        usual = without_cheap_maps(
            without_formulas(saved), _held_by_caller(joint.graph, num_fwd_outputs)
        )
        if survey is None:
            return usual
        return without_formulas(survey.choose(joint.graph, lasting, halves, usual))

    free = {x for x in lasting if _storages([x]) <= needed}
    forward, backward = min_cut(
        joint, joint_inputs, free, revise, num_fwd_outputs=num_fwd_outputs, **keywords
    )
    notes.read_saved(forward.graph, num_fwd_outputs)
    join_gradients(backward.graph)
    received = receivers(forward, backward, num_fwd_outputs)
    overwritten = _overwritten(forward.graph)
    callers = _held_by_caller(forward.graph, num_fwd_outputs) - needed
    # As under a checkpoint, what is computed again for a budget reads the inputs themselves.
    priced_copies = overwritten | (callers - _storages(forward.graph.find_nodes(op="placeholder")))
    is_priced = survey is not None and survey.price is not None
    changeable = overwritten | (
        (priced_copies if is_priced else callers) - _addressed(backward.graph)
    )
    # What backward writes to in turn has to stay the caller's tensor.
    stale = changeable - _storages(_write_targets(backward.graph))
    _save_copies(forward, stale, num_fwd_outputs)
    notes.read_shrunk(shrink_saved_tensors(forward, backward, num_fwd_outputs))
    keep_saved_images_turned(forward, backward, received)
    if survey is not None:
        survey.finish(joint.graph, forward.graph, num_fwd_outputs, priced_copies)
    return forward, backward


def _saved_by_eager(joint: Graph) -> set[int | None]:
    """Find the storages that eager saves. The caller may write to any other before backward."""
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
    results = arguments(forward.output_node())[0]
    returned = [node for node in results[:first_saved] if isinstance(node, Node)]
    return _storages([*forward.find_nodes(op="placeholder"), *returned])


def _addressed(backward: Graph) -> set[int | None]:
    """Find the storages that may be read outside a tensor's elements, which a copy lacks."""
    views = backward.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    return _storages(views)


def _save_copies(forward: GraphModule, stale: set[int | None], first_saved: int) -> None:
    """Save a copy in place of each tensor that may change before backward.

    Backward would raise or, after a write that autograd does not count, read the new value.
    """
    output = forward.graph.output_node()
    results = list(arguments(output)[0])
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


def _write_targets(graph: Graph) -> list[Node]:
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [arguments(write)[0] for write in writes]


def _storages(nodes: list[Node]) -> set[int | None]:
    return set(storages_of([node.meta.get("val") for node in nodes])) - {None}
