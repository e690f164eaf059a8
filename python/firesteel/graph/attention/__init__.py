"""Recognises attention that is written out by hand, and puts one operator in its place.

The pattern is `softmax(mask(q @ k * scale), -1) @ v`, where the scale and the mask are optional and
nothing else uses what lies between the two products, but for its own backward in a joint graph.
"""

import math
import operator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._compat.gpu.cuda import matmul_may_use_tf32
from ..._compat.tensors.examples import example_size, storage_of
from ...ir.dtypes import NARROW_FLOATS
from ...ir.target import Targets
from ...runtime.attention_ops import ATTENTION, ATTENTION_BACKWARD
from ..editing import Inserter, erase_unused, example
from .backward import Backward, match_backward
from .forward import Forward, match_forward

aten = torch.ops.aten

# With fewer queries or keys, or with fewer scores, two matmuls around a fused softmax are quicker.
SHORTEST = 512
FEWEST_SCORES = 1 << 24
# A GPU's program takes up to 128 queries, and there have to be programs for most multiprocessors.
SHORTEST_IN_TILES = 128
FEWEST_ROWS_IN_TILES = 1 << 13
_WIDEST_HEAD = 256


def recognise_attention(graph: Graph, targets: Targets) -> None:
    for softmax in graph.find_nodes(op="call_function", target=aten._softmax.default):
        if storage_of(softmax.meta.get("val")) is None or not (forward := match_forward(softmax)):
            continue
        query = example(forward.operands[0])
        has_kernels = targets(query.device).attends(query.dtype, is_backward=True)
        if not (_suits_tiles(forward) if has_kernels else _suits_flash(forward)):
            continue
        backward = match_backward(forward)
        inside = {*forward.inside, *(backward.inside if backward else ())}
        results = {forward.result, *(backward.results if backward else ())}
        if all(user in inside or user in results for node in inside for user in node.users):
            _replace(forward, backward)
            erase_unused(sorted(inside | results, reverse=True))


def _suits_tiles(forward: Forward) -> bool:
    query, _, value = map(example, forward.operands)
    *heads, queries, keys = map(example_size, example(forward.softmax).shape)
    return (
        # Without the tensor cores, the library's matmuls are far ahead.
        (query.dtype in NARROW_FLOATS or matmul_may_use_tf32())
        and min(queries, keys) >= SHORTEST_IN_TILES
        and math.prod(heads) * queries >= FEWEST_ROWS_IN_TILES
        and all(type(n) is int and 0 < n <= _WIDEST_HEAD for n in (query.size(-1), value.size(-1)))
        and (query.dim() == 3 or type(query.size(1)) is int)
    )


def _suits_flash(forward: Forward) -> bool:
    query, _, value = map(example, forward.operands)
    sizes = [*map(example_size, example(forward.softmax).shape)]
    typed = [*forward.inside, *filter(None, [forward.mask])]
    return (
        query.device.type == "cpu"
        # In half types eager rounds the scores, and the kernel does not.
        and query.dtype in (torch.float32, torch.float64)
        and all(example(node).dtype in (query.dtype, torch.bool) for node in typed)
        and min(sizes[-2:]) >= SHORTEST
        and math.prod(sizes) >= FEWEST_SCORES
        and statically_known_true((query.size(-1) == value.size(-1)) & (query.size(-1) > 0))
    )


def _replace(forward: Forward, backward: Backward | None) -> None:
    insert = Inserter(forward.result)
    query, keys, value = forward.operands
    key = insert.call(aten.transpose.int, keys, -2, -1)
    heads = [_as_heads(insert, x) for x in (query, key, value)]
    mask = forward.mask
    while mask is not None and example(mask).dim() < example(query).dim():
        mask = insert.call(aten.unsqueeze.default, mask, 0)
    mask = mask and _with_four_dims(insert, mask)
    settings = forward.scale, forward.fill, forward.fills_on, forward.scaled, forward.masked
    saved = _parts(insert, insert.call(ATTENTION, *heads, mask, *settings))
    _stand_in(insert, saved[0], forward.result)
    if backward is None:
        return
    insert = Inserter(min(backward.results))
    grad = _as_heads(insert, backward.upstream)
    found = _parts(insert, insert.call(ATTENTION_BACKWARD, grad, *saved, *heads, mask, *settings))
    found[1] = insert.call(aten.transpose.int, found[1], -2, -1)
    for gradient, old in zip(found, backward.gradients):
        if old is not None:
            _stand_in(insert, gradient, old)


def _parts(insert: Inserter, node: Node) -> list[Node]:
    return [insert.call(operator.getitem, node, at) for at in range(3)]


def _stand_in(insert: Inserter, heads: Node, product: Node) -> None:
    # Kernels read through the copy, which has the strides that readers expect.
    sizes = [-1, insert.size(heads, 2), insert.size(heads, 3)]
    product.replace_all_uses_with(
        insert.call(aten.view.default, insert.contiguous_copy(heads), sizes)
    )


def _with_four_dims(insert: Inserter, node: Node) -> Node:
    """Three dims are a batch of single heads."""
    return node if example(node).dim() == 4 else insert.call(aten.unsqueeze.default, node, 1)


def _as_heads(insert: Inserter, node: Node) -> Node:
    """Gives an operand four dims, and rows that are contiguous and do not overlap."""
    x = example(node)
    if not statically_known_true((x.stride(-1) == 1) & (x.stride(-2) >= x.size(-1))):
        node = insert.contiguous_copy(node)
    return _with_four_dims(insert, node)
