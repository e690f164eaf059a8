"""The passes that every ATen graph goes through."""

from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule, Node

from ..context.job import Job
from ..ir.target import Packing, Targets
from ..runtime.prologue import Recipe
from ..user_code import extensions
from .attention import recognise_attention
from .complex import split_complex
from .cse import merge_equal_nodes
from .editing import bypass_aliases
from .gpu_matmuls import pad_matmuls
from .losses.chunks import chunk_heads
from .losses.log_probabilities import recompute_log_probabilities
from .losses.training import plan_heads
from .masks import spread_picked_elements
from .unread import spare_unread_work


def run_passes(
    gm: GraphModule,
    job: Job,
    targets: Targets,
    is_called: Callable[[Node], bool],
    find_packable: Callable[[Graph, Targets], dict[Node, Packing]],
) -> tuple[Recipe, ...]:
    """Edit the graph in place. Only its nodes are kept current, not its Python code.

    Returns the recipes for the inputs that freezing has added.
    """
    if user_passes := extensions.registered("pass"):
        from .user_passes import run_user_passes

        run_user_passes(gm, user_passes, job.role, is_called)
    merge_equal_nodes(gm.graph)
    spare_unread_work(gm.graph)
    spread_picked_elements(gm.graph)
    recognise_attention(gm.graph, targets)
    is_inference = job.role == "inference"
    if is_inference:
        pad_matmuls(gm.graph, targets)
    recipes: tuple[Recipe, ...] = ()
    if job.weights:
        from .freezing import freeze

        recipes = freeze(gm, job.weights, lambda graph: find_packable(graph, targets))
    chunk_heads(gm, targets, is_inference)
    if is_inference:
        recompute_log_probabilities(gm.graph)
    split_complex(gm.graph)
    return recipes


def run_joint_passes(graph: Graph, targets: Targets) -> None:
    """Run the passes that change what forward saves, before it is split from backward."""
    spread_picked_elements(graph)
    recognise_attention(graph, targets)
    examples = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    if any(targets(x.device).pads_matmuls for x in examples if isinstance(x, torch.Tensor)):
        _pad_joint_matmuls(graph, targets)
    recompute_log_probabilities(graph, besides=plan_heads(graph, targets))


def _pad_joint_matmuls(graph: Graph, targets: Targets) -> None:
    # Autocast converts an input once for each op that reads it, and each copy would be saved.
    merge_equal_nodes(graph, only=torch.ops.aten._to_copy.default)
    bypass_aliases(graph)
    pad_matmuls(graph, targets)
