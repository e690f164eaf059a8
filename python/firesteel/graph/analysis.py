"""What a user's pass may ask about the graph that it is editing."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from . import flops, metadata, patterns, provenance, stored
from .fake_update import FakeUpdater


class Analysis:
    """The second argument of a pass. Answers are as of its start, or of the last `update`."""

    def __init__(
        self, gm: GraphModule, role: str, is_called: Callable[[Node], bool] = lambda node: False
    ) -> None:
        self._updater = FakeUpdater(gm)
        self._is_called = is_called
        self._stored: set[Node] | None = None
        # "inference", "forward" or "backward".
        self.role = role

    def update(self) -> list[Node]:
        """Compute the metadata that the edits so far have changed.

        Returns the nodes left without any because an input has none. The next update tries again.
        """
        self._stored = None
        return self._updater.update()

    def value(self, node: Node) -> Any:
        """Give the node's result, with fake tensors for tensors."""
        return metadata.value_of(node)

    def same_metadata(self, first: Node, second: Node) -> bool:
        """Tell whether dtype, shape, strides, offset, layout, device and storage surely agree."""
        return metadata.same_metadata(self.value(first), self.value(second))

    def shares_storage(self, first: Node, second: Node) -> bool:
        return metadata.shares_storage(first, second)

    def aliases(self, node: Node) -> list[Node]:
        """List the other nodes that share storage with `node`, in graph order."""
        return metadata.aliases_of(node)

    def is_stored(self, node: Node) -> bool:
        """Tell whether the node's result is certain to be in memory, and not fused away."""
        if self._stored is None:
            self._stored = stored.stored_nodes(self._updater.gm.graph, self._is_called)
        return node in self._stored

    def flops(self, node: Node | None = None) -> flops.Count | None:
        """Count the FLOPs of a node, or of the whole graph. None if they cannot be counted."""
        return flops.graph_flops(self._updater.gm) if node is None else flops.node_flops(node)

    def origin(self, node: Node) -> provenance.Origin:
        """Find the module and the line of the user's code that the node came from."""
        return provenance.origin_of(node)

    def follows_module(self, node: Node, module_type: type[nn.Module], target: Target) -> bool:
        """Tell whether `node` calls `target` on the result of a module, and is its only user."""
        return patterns.follows_module(node, module_type, target)
