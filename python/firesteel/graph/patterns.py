"""Matching calls in a graph that still has its modules."""

from torch import nn
from torch.fx import Node
from torch.fx.node import Target


def follows_module(node: Node, module_type: type[nn.Module], target: Target) -> bool:
    """Tell whether `node` applies a function, or a method by name, to the result of a module call.

    The module is exactly of `module_type`, since a subclass may compute anything. Its result is the
    node's first argument and has no other user, so a pass may replace the pair.
    """
    if node.op not in ("call_function", "call_method") or node.target != target or not node.args:
        return False
    source, owner = node.args[0], node.graph.owning_module
    if not isinstance(source, Node) or source.op != "call_module" or len(source.users) != 1:
        return False
    return owner is not None and type(owner.get_submodule(str(source.target))) is module_type
