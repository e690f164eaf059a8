"""Has backward compute a large elementwise result again, where that costs little but a store.

torch's partitioner saves whatever a matmul or attention reads in backward. But an activation's
result follows from the inputs that its gradient reads, and a float mask or repeated keys from much
less.
"""

from collections.abc import Callable, Collection

import torch
from torch.fx import Graph, Node

from .._compat.aot.partition import is_from_forward, may_be_saved, may_run_again
from .._compat.ops.operators import is_operator
from .._compat.tensors.examples import example_size, storage_of
from ..graph.editing import example
from ..graph.linear import descendants
from ..graph.losses.rules import RESHAPES, TURNS, is_map
from .keeping.cuts import saved_bytes

aten = torch.ops.aten

FEWEST_ELEMENTS = 1 << 19
_MOST_OPS = 24
# A weight's gradient is a matmul and a few views.
_MOST_READERS = 8
_AGAIN = "firesteel_again"


def without_cheap_maps(saved: list[Node], returned: Collection[int | None]) -> list[Node]:
    """Revise the choice of what to save. The caller holds the `returned` storages in any case."""
    kept = dict.fromkeys(saved)
    for node in sorted(saved, reverse=True):
        if _elements(node) < FEWEST_ELEMENTS or storage_of(example(node)) in returned:
            continue
        if (sources := _cheaper_sources(node, kept)) is not None:
            del kept[node]
            kept |= dict.fromkeys(sources)
            while _is_view(node):
                node = node.all_input_nodes[0]
            node.meta[_AGAIN] = True
    return list(kept)


def join_gradients(backward: Graph) -> None:
    """Move each such result, and its readers, behind the gradient that can share its kernel."""
    for node in [x for x in backward.nodes if x.meta.get(_AGAIN) and x.op == "call_function"]:
        inputs = _sources(node, lambda x: x.op == "placeholder") or ()
        same_size = [x for x in inputs if _elements(x) == _elements(node)]
        gradient = max(_gradients_reading(same_size), default=node)
        moved = descendants([node])
        can_move = all(
            is_operator(x.target) and may_run_again(x) and not x.is_impure() for x in moved
        )
        if len(moved) <= _MOST_READERS and gradient not in moved and can_move:
            for earlier in sorted((x for x in moved if x < gradient), reverse=True):
                gradient.append(earlier)


def _cheaper_sources(node: Node, kept: Collection[Node]) -> list[Node] | None:
    """Find what to save in a node's place: an activation's inputs, or half the bytes at most."""
    sources = _sources(node, lambda x: x in kept)
    if sources is not None and all(x in kept and _elements(x) == _elements(node) for x in sources):
        return sources
    most = _bytes(node) // 2

    def is_small(x: Node) -> bool:
        return not _is_constant(x) and not _is_view(x) and 0 < _bytes(x) <= most

    sources = _sources(node, lambda x: x in kept or is_small(x))
    return sources if sources is not None and sum(map(_bytes, sources)) <= most else None


def _sources(node: Node, is_source: Callable[[Node], bool]) -> list[Node] | None:
    """Find the tensors that a node is a short elementwise formula of."""
    found, waiting, seen = [], [node], {node}
    has_map = False
    while waiting:
        current = waiting.pop()
        is_formula = _is_view(current) or _is_constant(current) or is_map(current)
        if (current is node or not is_source(current)) and is_formula and may_run_again(current):
            has_map |= not _is_view(current)
            fresh = [x for x in current.all_input_nodes if x not in seen]
            seen.update(fresh)
            waiting += fresh
        elif current is node or not may_be_saved(current) or len(seen) > _MOST_OPS:
            return None
        elif not isinstance(example(current), torch.SymInt):
            found.append(current)
    is_plain = all(storage_of(example(x)) is not None for x in found)
    return found if has_map and is_plain else None


def _gradients_reading(sources: list[Node]) -> list[Node]:
    found: list[Node] = []
    waiting, seen = list(sources), set(sources)
    while waiting:
        for user in waiting.pop().users:
            if user not in seen and (_is_view(user) or is_map(user)):
                seen.add(user)
                (waiting if is_from_forward(user) or _is_view(user) else found).append(user)
    return found


def _is_view(node: Node) -> bool:
    is_copy = node.target is aten.clone.default
    return not is_copy and node.target in (
        *RESHAPES,
        *TURNS,
        aten.expand.default,
        aten.slice.Tensor,
    )


def _is_constant(node: Node) -> bool:
    return node.target is aten.scalar_tensor.default


def _elements(node: Node) -> int:
    value = node.meta.get("val")
    return 0 if storage_of(value) is None else example_size(example(node).numel())


def _bytes(node: Node) -> int:
    return example_size(saved_bytes(node)) if _elements(node) else 0
