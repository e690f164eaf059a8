"""The step in which AOTAutograd ties backward nodes to forward ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch.fx import GraphModule

from ..patches import Patch


def matching_with(match: Callable[[GraphModule], None]) -> AbstractContextManager[object]:
    """Have `match` do that step."""
    return Patch.BACKWARD_ORIGINS.to(match)
