"""The step in which AOTAutograd ties backward nodes to forward ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch._functorch._aot_autograd import graph_capture
from torch.fx import GraphModule


def matching_with(match: Callable[[GraphModule], None]) -> AbstractContextManager[Any]:
    """Have `match` do that step. Dynamo's lock keeps other threads from compiling meanwhile."""
    return patch.object(graph_capture, "copy_fwd_metadata_to_bw_nodes", match)
