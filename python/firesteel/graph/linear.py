"""Follows gradients through backward, which is linear in them. A gradient of None is zero."""

from collections.abc import Collection, Iterable

import torch
from torch.fx import Node, map_arg

from .._compat.ops.operators import is_operator
from .._compat.tensors.examples import storage_of
from .editing import Inserter, argument, arguments, example
from .metadata import same_type

aten = torch.ops.aten

_IN_FIRST = (
    *(aten._to_copy.default, aten._unsafe_view.default, aten.clone.default, aten.neg.default),
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.div.Tensor, aten.div.Scalar, aten.gather.default, aten.index.Tensor),
    *(aten.new_zeros.default, aten.zeros_like.default),
)
_IN_ANY_ONE = (aten.mul.Tensor, aten.mul.Scalar, aten.mm.default, aten.bmm.default)
# The positions of the terms that each adds or chooses among.
_TERMS = {
    aten.add.Tensor: (0, 1),
    aten.sub.Tensor: (0, 1),
    aten.where.self: (1, 2),
    aten.scatter.src: (0, 3),
    aten.scatter_add.default: (0, 3),
    aten.index_put.default: (0, 2),
    aten.masked_fill.Scalar: (0, 2),
}
_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)


class NotLinear(Exception):
    """A gradient reaches an op that is not known to be linear in it."""


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """Find these nodes and all whose elements depend on theirs."""
    found = set(waiting := list(nodes))
    while waiting:
        for user in waiting.pop().users:
            is_size = isinstance(user.meta.get("val"), torch.SymInt)
            if user not in found and user.op != "output" and not is_size:
                found.add(user)
                waiting.append(user)
    return found


def is_linear(node: Node, gradients: Collection[Node]) -> bool:
    """Tell whether scaling these of its operands scales its result alike."""
    target = node.target
    if not is_operator(target) or storage_of(node.meta.get("val")) is None:
        return False
    if not example(node).is_floating_point():
        return False
    places = {at for at, x in enumerate(node.args) if isinstance(x, Node) and x in gradients}
    if {node.args[at] for at in places} != {x for x in node.all_input_nodes if x in gradients}:
        return False
    if terms := _TERMS.get(target):
        return places <= {*terms} and all(at in places or _is_zero(node.args[at]) for at in terms)
    if target in _IN_ANY_ONE:
        return len(places) == 1
    if target is aten.constant_pad_nd.default:
        return bool(argument(node, "value") == 0)
    is_gradient_formula = target.namespace == "aten" and "_backward" in target.__name__
    is_view = target.is_view and target is not aten.view.dtype
    return places == {0} and (target in _IN_FIRST or is_view or is_gradient_formula)


def _is_zero(x: object) -> bool:
    if not isinstance(x, Node):
        return bool(x == 0)
    return x.target in _ZEROS or (x.target is aten.scalar_tensor.default and _is_zero(x.args[0]))


def copy_with(nodes: Iterable[Node], given: dict[Node, Node | None]) -> dict[Node, Node | None]:
    """Copy these nodes, in order, with the `given` stand-ins for their operands.

    Returns what stands for each. Raises `NotLinear` where it cannot tell what a zero becomes.
    """
    stands_for = dict(given)
    for node in nodes:
        zeros = {x for x in node.all_input_nodes if stands_for.get(x, x) is None}
        insert = Inserter(node)
        if zeros and is_linear(node, zeros):
            stands_for[node] = None
        elif zeros:
            stands_for[node] = _other_term(insert, node, stands_for)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: stands_for.get(x, x))
            stands_for[node] = insert.call(node.target, *args, **kwargs)  # type: ignore[arg-type]
    return stands_for


def _other_term(insert: Inserter, node: Node, stands_for: dict[Node, Node | None]) -> Node:
    if node.target is not aten.add.Tensor or node.kwargs:
        raise NotLinear
    first, second = (stands_for.get(x, x) for x in arguments(node))
    term = second if first is None else first
    if not isinstance(term, Node) or not same_type(example(node), example(term)):
        raise NotLinear
    return insert.laid_out_as(term, example(node))
