"""Computes on all elements, where those that a mask picks are only summed or put back.

`x[mask].exp().mean()` and `y[mask] = x[mask] * 2` then have no tensor whose size depends on data.
"""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .editing import ALIASES, Inserter, argument, arguments, erase_unused, example
from .losses.rules import is_map
from .metadata import same_sizes

aten = torch.ops.aten

_PICKS = (aten.index.Tensor, aten.masked_select.default)
_PUTS = (aten.index_put.default, aten.masked_scatter.default)
_TOTALS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
_ZEROS = (aten.zeros.default, aten.new_zeros.default)
_KEEPS = (*ALIASES, aten.view.default)


def spread_picked_elements(graph: Graph) -> None:
    picks: dict[Node, list[Node]] = {}
    for target in _PICKS:
        for node in graph.find_nodes(op="call_function", target=target):
            if (mask := _whole_mask(node)) is not None:
                picks.setdefault(mask, []).append(node)
    for mask, nodes in picks.items():
        _Spreading(graph, mask, nodes).rewrite()


def _whole_mask(node: Node) -> Node | None:
    """Find the mask of a pick or a put, if it has one element for each of the tensor's."""
    x, mask = arguments(node)[:2]
    if isinstance(mask, list | tuple):
        mask = mask[0] if len(mask) == 1 else None
    if mask is None or example(mask).dtype is not torch.bool or example(x).is_complex():
        return None
    is_whole = example(mask).dim() and same_sizes(example(mask).shape, example(x).shape)
    return mask if is_whole and example(mask).device == example(x).device else None


class _Spreading:
    def __init__(self, graph: Graph, mask: Node, picks: list[Node]) -> None:
        self._graph, self._mask, self._picks = graph, mask, picks
        # The vectors with an element for each one picked, which could have one for each in all.
        self._vectors: dict[Node, None] = {}
        self._spread: dict[Node, Node] = {}

    def rewrite(self) -> None:
        for node in [x for x in self._graph.nodes if x > self._mask and x.op == "call_function"]:
            if node in self._picks or self._is_elementwise(node):
                self._vectors[node] = None
            elif node.target in _TOTALS and node.args[0] in self._vectors:
                self._replace(node, self._total(node))
            elif self._is_put(node):
                self._replace(node, self._put(node))
            elif node.target is aten.new_zeros.default and node.args[0] in self._vectors:
                node.update_arg(0, self._mask)
                node.update_kwarg("dtype", example(node).dtype)
        erase_unused(reversed(self._vectors))
        for node in self._picks:
            if node.users and all(x.target is aten.sym_size.int for x in node.users):
                self._only_count(node)

    def _is_put(self, node: Node) -> bool:
        is_masked = node.target in _PUTS and _whole_mask(node) is self._mask
        return is_masked and node.args[2] in self._vectors

    def _is_elementwise(self, node: Node) -> bool:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.dim() != 1:
            return False
        is_picked = any(same_sizes(value.shape, example(x).shape) for x in self._picks)
        if not is_picked or value.device != example(self._mask).device:
            return False
        if node.target in _ZEROS or node.target in _KEEPS:
            return node.target in _ZEROS or node.args[0] in self._vectors
        # An op on integers may raise for an element that is not picked.
        if not is_map(node) or not (value.is_floating_point() or value.dtype is torch.bool):
            return False
        return all(x in self._vectors or _is_one_number(x) for x in node.all_input_nodes)

    def _whole(self, vector: Node) -> Node:
        """Make the tensor of the mask's shape from which the vector could be picked."""
        waiting, needed = [vector], set[Node]()
        while waiting:
            if (node := waiting.pop()) in self._vectors and not (
                node in needed or node in self._spread
            ):
                needed.add(node)
                waiting += () if node in self._picks else node.all_input_nodes
        for node in sorted(needed):
            self._spread[node] = self._spread_one(node)
        return self._spread[vector]

    def _spread_one(self, node: Any) -> Node:
        insert, first = Inserter(node), node.args[0]
        if node in self._picks:
            return first
        if node.target in _KEEPS or (node.target is aten.expand.default and first in self._spread):
            return self._spread[first]
        if node.target in _ZEROS:
            return insert.call(aten.zeros_like.default, self._mask, dtype=example(node).dtype)
        if node.target is aten.expand.default:
            sizes = [insert.size(self._mask, dim) for dim in range(example(self._mask).dim())]
            return insert.call(aten.expand.default, first, sizes)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._spread.get(x, x))
        return insert.call(node.target, *args, **kwargs)

    def _total(self, node: Node) -> Node:
        insert, result = Inserter(node), example(node)
        whole = insert.cast(self._whole(arguments(node)[0]), result.dtype)
        is_mean = node.target in (aten.mean.default, aten.mean.dim)
        wide = torch.promote_types(result.dtype, torch.float32) if is_mean else result.dtype
        picked = insert.call(aten.where.self, self._mask, whole, _zero(insert, whole))
        total = insert.call(aten.sum.default, picked, dtype=wide)
        if is_mean:
            total = insert.call(aten.div.Tensor, total, insert.call(aten.sum.default, self._mask))
        total = insert.cast(total, result.dtype)
        return insert.call(aten.view.default, total, [1]) if result.dim() else total

    def _put(self, node: Node) -> Node:
        insert, (old, _, vector, *_) = Inserter(node), arguments(node)
        new = self._whole(vector)
        if node.target is aten.index_put.default and argument(node, "accumulate"):
            new = insert.call(aten.add.Tensor, old, new)
        return insert.laid_out_as(insert.call(aten.where.self, self._mask, new, old), example(node))

    def _replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self._graph.erase_node(old)

    def _only_count(self, pick: Node) -> None:
        insert, sizes = Inserter(pick), [*pick.users]
        total = insert.call(aten.sum.default, self._mask)
        count = insert.call_giving(example(sizes[0]), aten._local_scalar_dense.default, total)
        count.meta["unbacked_bindings"] = dict.fromkeys(pick.meta.get("unbacked_bindings", ()), ())
        for size in sizes:
            self._replace(size, count)
        self._graph.erase_node(pick)


def _is_one_number(node: Node) -> bool:
    value = node.meta.get("val")
    return not isinstance(value, torch.Tensor) or same_sizes(value.shape, [1] * value.dim())


def _zero(insert: Inserter, like: Node) -> Node:
    value = example(like)
    return insert.call(aten.scalar_tensor.default, 0, dtype=value.dtype, device=value.device)
