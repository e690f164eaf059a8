"""Which nodes are certain to be in memory, whatever the scheduler fuses."""

import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.ops.operators import is_operator

_WHOLE_VIEWS = frozenset(
    {"alias", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze"}
    | {"permute", "t", "transpose", "expand"}
)
# A call is dropped if nothing needs its values. These ops need those of every operand, as others
# may not: `ones_like(x)`, `x ** 0`, a `where` with a constant condition, a slice of a `cat`.
_READ_ALL = frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "abs", "reciprocal", "clone", "_to_copy"}
    | {"exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "erf", "relu", "gelu"}
    | {"silu", "sum", "mean", "amax", "amin", "_softmax", "_log_softmax"}
)


def stored_nodes(graph: Graph, is_called: Callable[[Node], bool]) -> set[Node]:
    """Find inputs, outputs, and the operands and results of the calls that the outputs need."""
    needed = set(graph.output_node().all_input_nodes)
    stored = set(needed)
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "get_attr"):
            stored.add(node)
        elif node not in needed or node.op != "call_function":
            continue
        elif is_called(node):
            needed.update(node.all_input_nodes)
            stored.update([node, *node.all_input_nodes])
            stored.update(user for user in node.users if user.target is operator.getitem)
        elif node.target is operator.getitem:
            needed.update(filter(is_called, node.all_input_nodes))
        elif _is_whole_view(node):
            needed.add(node.all_input_nodes[0])
            if node in stored:
                stored.add(node.all_input_nodes[0])
        elif _name(node) in _READ_ALL and _is_float_with_elements(node):
            needed.update(node.all_input_nodes)
    for node in graph.nodes:
        if _is_whole_view(node) and node.all_input_nodes[0] in stored:
            stored.add(node)
    return {node for node in stored if _holds_tensors(node)}


def _name(node: Node) -> str:
    is_aten = is_operator(node.target) and node.target.namespace == "aten"
    return node.target.overloadpacket.__name__ if is_aten else ""  # type: ignore[union-attr]


def _is_whole_view(node: Node) -> bool:
    is_view = _name(node) in _WHOLE_VIEWS and node.target is not torch.ops.aten.view.dtype
    return is_view and _has_elements(node.meta.get("val"))


def _has_elements(value: object) -> bool:
    return isinstance(value, torch.Tensor) and statically_known_true(value.numel() > 0)


def _is_float_with_elements(node: Node) -> bool:
    """Tell a float that has elements. Integer arithmetic may be folded away, as `x * 0` can be."""
    value = node.meta.get("val")
    return _has_elements(value) and value.dtype.is_floating_point  # type: ignore[union-attr]


def _holds_tensors(node: Node) -> bool:
    value = node.meta.get("val")
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, torch.Tensor) for part in parts)
