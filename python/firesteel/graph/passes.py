"""The passes that every ATen graph goes through."""

from torch.fx import GraphModule

from ..job import Job
from .cse import merge_equal_nodes


def run_passes(gm: GraphModule, job: Job) -> None:
    """Edits the graph in place. Only its nodes are kept current, not its Python code."""
    merge_equal_nodes(gm.graph)
