"""Recognises attention that is written out by hand, and calls the CPU's flash kernel for it.

The pattern is `softmax(mask(q @ k * scale), -1) @ v`, where the scale and the mask are optional and
nothing else uses what lies between the two products.
"""

import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.tensors.examples import example_size, storage_of
from ..runtime.attention import hides_later_keys, redo_doubtful_rows
from .editing import Inserter, arguments, erase_unused, example, only_user
from .metadata import same_sizes

aten, prims = torch.ops.aten, torch.ops.prims

# With fewer queries or keys, or with fewer scores, two matmuls around a fused softmax are quicker.
SHORTEST = 512
FEWEST_SCORES = 1 << 24
# A fill above this is a score like any other, and most rows would be done twice.
_HIGHEST_FILL = -1e4
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.clone.default, aten.expand.default)
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default


@dataclass(slots=True)
class _Match:
    # What the kernel replaces, in the graph's order. The last is the result.
    nodes: list[Node] = field(default_factory=list)
    scale: float = 1.0
    # Added to the scores if it is a float. If a bool, `fill` replaces those where it is `fills_on`.
    mask: Node | None = None
    fill: float = -math.inf
    fills_on: bool = True


def recognise_attention(graph: Graph) -> None:
    for softmax in graph.find_nodes(op="call_function", target=aten._softmax.default):
        if _is_worth_it(softmax) and (match := _match_scores(softmax)):
            _replace(match, softmax)


def _is_worth_it(softmax: Node) -> bool:
    scores: Any = softmax.meta.get("val")
    if storage_of(scores) is None or scores.dim() not in (3, 4):
        return False
    sizes = [example_size(size) for size in scores.shape]
    return (
        scores.device.type == "cpu"
        # In half types eager rounds the scores, and the kernel does not.
        and scores.dtype in (torch.float32, torch.float64)
        and softmax.args[1] in (-1, scores.dim() - 1)
        and min(sizes[-2:]) >= SHORTEST
        and math.prod(sizes) >= FEWEST_SCORES
        and all(statically_known_true(size > 0) for size in scores.shape)
    )


def _match_scores(softmax: Node) -> _Match | None:
    """Matches the nodes from the first product to the softmax."""
    match, shape = _Match(), example(softmax).shape
    chain = [softmax, arguments(softmax)[0]]
    for take in (_take_mask, _take_scale):
        if (source := take(chain[-1], match)) is not None:
            chain.append(source)
    if not all(same_sizes(example(node).shape, shape) for node in chain):
        return None
    while _keeps_elements(chain[-1]):
        chain.append(arguments(chain[-1])[0])
    match.nodes = chain[::-1]
    is_private = all(only_user(node) is user for user, node in itertools.pairwise(chain))
    has_one_type = all(example(node).dtype is example(softmax).dtype for node in chain)
    return match if is_private and has_one_type and _is_product(chain[-1], shape) else None


def _take_mask(node: Node, match: _Match) -> Node | None:
    """Returns the scores before it."""
    args = arguments(node)
    if node.target is aten.add.Tensor and not node.kwargs and isinstance(args[1], Node):
        scores, mask = args if _comes_from_product(args[0]) else args[::-1]
        if getattr(example(mask), "dtype", None) is not example(node).dtype:
            return None
    elif node.target is aten.masked_fill.Scalar and _is_fill(args[2]):
        scores, mask, match.fill = args
    elif node.target is aten.where.self and _is_fill(fill := _number(args[1])):
        mask, scores, match.fill = args[0], args[2], fill
    elif node.target is aten.where.self and _is_fill(fill := _number(args[2])):
        mask, scores, match.fill, match.fills_on = args[0], args[1], fill, False
    else:
        return None
    match.mask = mask
    return scores


def _take_scale(node: Node, match: _Match) -> Node | None:
    divides = node.target in (aten.div.Tensor, aten.div.Scalar)
    if not divides and node.target not in (aten.mul.Tensor, aten.mul.Scalar):
        return None
    scores, factor = arguments(node)
    if not isinstance(factor, int | float) or not 1e-30 < factor < 1e30:
        return None
    match.scale = 1 / factor if divides else float(factor)
    return scores


def _comes_from_product(node: Node) -> bool:
    node = _take_scale(node, _Match()) or node
    while _keeps_elements(node):
        node = arguments(node)[0]
    return node.target is aten.bmm.default


def _number(node: Node) -> object:
    """Finds the number that a tensor is known to be filled with."""
    if node.target is aten.scalar_tensor.default:
        return node.args[0]
    return node.args[1] if node.target is aten.full.default else None


def _is_fill(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and value <= _HIGHEST_FILL


def _keeps_elements(node: Node) -> bool:
    """Whether it has the elements of its argument, in the same order."""
    return node.target in _RESHAPES and statically_known_true(
        example(node).numel() == example(node.args[0]).numel()
    )


def _is_product(node: Node, shape: torch.Size) -> bool:
    return node.target is aten.bmm.default and same_sizes(example(node).shape[1:], shape[-2:])


def _operand(node: Node, leading: torch.Size) -> Node | None:
    """Finds an operand of `bmm` as it was before `matmul` merged its leading dims."""
    shape, found = (*leading, *example(node).shape[1:]), None
    while True:
        found = node if same_sizes(example(node).shape, shape) else found
        if not _keeps_elements(node):
            return found
        node = arguments(node)[0]


def _follow(node: Node, nodes: list[Node]) -> Node | None:
    """Steps to the node's only user, and adds that to `nodes`."""
    if (user := only_user(node)) is not None and user.args[0] is node:
        nodes.append(user)
        return user
    return None


def _replace(match: _Match, softmax: Node) -> None:
    shape, nodes = example(softmax).shape, match.nodes
    last = _follow(softmax, nodes)
    while last is not None and _keeps_elements(last):
        last = _follow(last, nodes)
    if last is None or last.target is not aten.bmm.default or last.args[1] in nodes:
        return
    if not same_sizes(example(last.args[0]).shape[1:], shape[-2:]):
        return
    found = [_operand(x, shape[:-2]) for x in (*arguments(nodes[0]), arguments(last)[1])]
    operands = [x for x in found if x is not None]
    if len(operands) < len(found):
        return
    query, keys, value = operands
    width = example(query).size(-1)
    if not statically_known_true((width == example(value).size(-1)) & (width > 0)):
        return

    insert = Inserter(last)
    key = insert.call(aten.transpose.int, keys, -2, -1)
    heads = [_as_heads(insert, x) for x in (query, key, value)]
    mask = match.mask and _with_four_dims(insert, match.mask)
    bias = mask and _as_bias(insert, mask, match, example(softmax))
    both = insert.call(_FLASH, *heads, 0.0, False, attn_mask=bias, scale=match.scale)
    if bias is not None:
        is_causal = Inserter(both).call_giving(None, hides_later_keys, bias, *heads, match.scale)
        del is_causal.meta["val"]  # A bool there would be taken for a constant.
        both.update_arg(4, is_causal)
    result, totals = (insert.call(operator.getitem, both, at) for at in range(2))
    settings = match.scale, mask, match.fill, match.fills_on
    result = insert.call_giving(
        example(result), redo_doubtful_rows, result, totals, *heads, *settings
    )
    # Kernels read through the copy, which has the strides that readers expect.
    result = insert.call(prims.collapse_view.default, insert.contiguous_copy(result), 0, 1)
    last.replace_all_uses_with(result)
    erase_unused(reversed(nodes))


def _with_four_dims(insert: Inserter, node: Node) -> Node:
    while example(node).dim() < 4:
        node = insert.call(aten.unsqueeze.default, node, 0)
    return node


def _as_heads(insert: Inserter, node: Node) -> Node:
    """Gives an operand four dims.

    The kernel hands rows to BLAS, so they are contiguous and do not overlap.
    """
    x = example(node)
    if not statically_known_true((x.stride(-1) == 1) & (x.stride(-2) >= x.size(-1))):
        node = insert.contiguous_copy(node)
    return _with_four_dims(insert, node)


def _as_bias(insert: Inserter, mask: Node, match: _Match, scores: torch.Tensor) -> Node:
    if example(mask).dtype is torch.bool:
        kind = {"dtype": scores.dtype, "device": scores.device}
        values = (-math.inf, 0.0) if match.fills_on else (0.0, -math.inf)
        choices = [insert.call(aten.scalar_tensor.default, value, **kind) for value in values]
        mask = insert.call(aten.where.self, mask, *choices)
    is_dense = statically_known_true(example(mask).stride(-1) == 1)
    return mask if is_dense else insert.contiguous_copy(mask)
