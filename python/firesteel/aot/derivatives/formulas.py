"""Saves what eager saves, where torch's partitioner would save a part of a gradient's formula.

For `sin(x)` it may save `cos(x)`, which takes as much memory as `x` and gives no second derivative.
"""

from collections.abc import Callable, Collection, Iterable

import torch
from torch.fx import Node

from ..._compat.aot.partition import draws, is_from_backward, may_be_saved, may_run_again
from ..._compat.ops.operators import is_operator
from ..._compat.tensors.examples import example_of, example_size
from ..keeping.cuts import saved_bytes


def is_formula(node: Node) -> bool:
    """Whether backward computes it, so that a derivative of backward may read its operands."""
    # A view that a pass has erased has no operand any more.
    while (
        is_from_backward(node) and getattr(node.target, "is_view", False) and node.all_input_nodes
    ):
        node = node.all_input_nodes[0]
    value = example_of(node)
    is_tensor = isinstance(value, torch.Tensor)
    return (
        is_from_backward(node) and is_tensor and (value.is_floating_point() or value.is_complex())
    )


def without_formulas(saved: list[Node]) -> list[Node]:
    """Revise the choice of what to save. It grows only where random numbers would be lost."""
    kept = dict.fromkeys(saved)
    for node in filter(is_formula, saved):
        inside = _behind(node, lambda x: is_from_backward(x) and not _is_size(x))
        operands = [x for y in inside for x in y.all_input_nodes if x not in inside]
        fresh = [x for x in dict.fromkeys(operands) if x not in kept]
        if not (fresh and all(map(may_run_again, inside)) and all(map(may_be_saved, fresh))):
            continue
        if _bytes(fresh) <= _bytes([node]) or _follows_a_draw(node, kept):
            del kept[node]
            kept |= dict.fromkeys(fresh)
    return list(kept)


def _behind(node: Node, is_entered: Callable[[Node], bool]) -> dict[Node, None]:
    found, waiting = {node: None}, [node]
    while waiting:
        more = [x for x in waiting.pop().all_input_nodes if x not in found and is_entered(x)]
        found |= dict.fromkeys(more)
        waiting += more
    return found


def _follows_a_draw(node: Node, kept: Collection[Node]) -> bool:
    return any(is_operator(x.target) and draws(x) for x in _behind(node, lambda x: x not in kept))


def _is_size(node: Node) -> bool:
    return isinstance(example_of(node), torch.SymInt)


def _bytes(nodes: Iterable[Node]) -> int:
    tensors = (x for x in nodes if isinstance(example_of(x), torch.Tensor))
    return sum(example_size(saved_bytes(x)) for x in tensors)
