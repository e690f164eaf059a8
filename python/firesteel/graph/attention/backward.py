"""Matches what autograd has derived from attention's forward, in a joint graph."""

from typing import NamedTuple

import torch
from torch.fx import Node

from ..editing import ALIASES, arguments, example, only_user
from ..metadata import same_sizes
from .forward import Forward, filling_of, is_cast, keeps_elements, operand, scale_of

aten = torch.ops.aten


class Backward(NamedTuple):
    inside: list[Node]
    upstream: Node  # The gradient of the result, with its leading dims.
    gradients: tuple[Node | None, ...]  # Of the forward's operands, where they are wanted.

    @property
    def results(self) -> list[Node]:
        return [node for node in self.gradients if node is not None]


def match_backward(forward: Forward) -> Backward | None:
    """Any other user of a node inside, such as a bias's gradient, is for the caller to find."""
    saved = _with_aliases(forward.softmax)
    users = [
        x for node in saved for x in node.users if x.target is aten._softmax_backward_data.default
    ]
    if (
        len(users) != 1
        or users[0].args[1] not in saved
        or users[0].args[2] != forward.softmax.args[1]
    ):
        return None
    before = [users[0], arguments(users[0])[0]]
    while _is_copy(before[-1], forward):
        before.append(arguments(before[-1])[0])
    if before[-1].target is not aten.bmm.default or not (
        after := _through_scores(users[0], forward)
    ):
        return None
    grad, values = arguments(before[-1])
    query, key = arguments(forward.inside[0])
    shape = example(forward.softmax).shape
    upstream = operand(grad, shape[:-2])
    if upstream is None or not _is_transposed(values, arguments(forward.result)[1]):
        return None
    if not same_sizes(example(after[-1]).shape[1:], shape[-2:]):
        return None
    gradients = (
        _product(after[-1], key, at=0),
        _product(after[-1], query, at=1),
        _product(grad, forward.inside[-1], at=1),
    )
    turned = [] if gradients[2] is None else [arguments(gradients[2])[0]]
    found = Backward([*saved, *before, *after, *turned], upstream, gradients)
    return found if found.results else None


def _through_scores(start: Node, forward: Forward) -> list[Node] | None:
    """Follows the gradient back through the mask and the scale, which must be the forward's."""
    has_fill = forward.mask is not None and example(forward.mask).dtype is torch.bool
    nodes, scale = [start], 1.0
    while (user := only_user(nodes[-1])) is not None and user.target is not aten.bmm.default:
        if has_fill and (filling := filling_of(user)):
            mask, is_whole = filling.mask, same_sizes(example(user).shape, example(start).shape)
            is_same = _unaliased(mask) is _unaliased(forward.mask) and is_whole
            if not is_same or (filling.fill, filling.fills_on) != (0, forward.fills_on):
                return None
            has_fill = False
        elif factor := scale_of(user):
            scale *= factor
        elif not _is_copy(user, forward):
            return None
        nodes.append(user)
    return nodes if scale == forward.scale and not has_fill else None


def _is_copy(node: Node, forward: Forward) -> bool:
    types = (example(forward.result).dtype, torch.float32)
    return keeps_elements(node) or (is_cast(node) and example(node).dtype in types)


def _product(given: Node, other: Node, at: int) -> Node | None:
    """Finds the `bmm` with `given` as its argument `at`, and the transpose of `other`."""
    for user in given.users:
        is_product = user.target is aten.bmm.default and user.args[at] is given
        if is_product and _is_transposed(arguments(user)[1 - at], other):
            return user
    return None


def _is_transposed(node: Node, source: Node) -> bool:
    is_turned = node.target is aten.transpose.int and node.args[1:] == (1, 2)
    return is_turned and _unaliased(arguments(node)[0]) is _unaliased(source)


def _with_aliases(node: Node) -> list[Node]:
    return [
        node,
        *[x for user in node.users if user.target in ALIASES for x in _with_aliases(user)],
    ]


def _unaliased(node: Node | None) -> Node | None:
    while node is not None and node.target in ALIASES:
        node = arguments(node)[0]
    return node
