"""The step in which AOTAutograd ties backward nodes to forward ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch._functorch._aot_autograd import graph_capture
from torch.fx import GraphModule


@contextmanager
def matching_with(match: Callable[[GraphModule], None]) -> Iterator[None]:
    """Have `match` do that step. Dynamo's lock keeps other threads from compiling meanwhile."""
    own = graph_capture.copy_fwd_metadata_to_bw_nodes
    graph_capture.copy_fwd_metadata_to_bw_nodes = match  # type: ignore[assignment]
    try:
        yield
    finally:
        graph_capture.copy_fwd_metadata_to_bw_nodes = own
