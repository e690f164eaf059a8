"""The passes that every ATen graph goes through."""

from collections.abc import Callable

from torch.fx import Graph, GraphModule, Node

from .. import extensions
from ..job import Job
from ..runtime.prologue import Recipe
from .attention import recognise_attention
from .cse import merge_equal_nodes


def run_passes(
    gm: GraphModule,
    job: Job,
    is_called: Callable[[Node], bool],
    find_packable: Callable[[Graph], list[Node]],
) -> tuple[Recipe, ...]:
    """Edits the graph in place. Only its nodes are kept current, not its Python code.

    Returns the recipes for the inputs that freezing has added.
    """
    if user_passes := extensions.registered("pass"):
        from .user_passes import run_user_passes

        run_user_passes(gm, user_passes, job.role, is_called)
    merge_equal_nodes(gm.graph)
    recognise_attention(gm.graph)
    if not job.weights:
        return ()
    from .freezing import freeze

    return freeze(gm, job.weights, find_packable)
