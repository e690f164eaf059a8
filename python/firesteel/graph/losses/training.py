"""Decides, on the joint graph, which half computes the gradients that go through a large head.

If the gradient that comes in is one number, forward computes them for a gradient of 1 while it has
each chunk of logits, and backward only scales them. Otherwise backward computes the logits again.
"""

import heapq
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from ..._compat.aot.partition import (
    is_gradient_input,
    mark_recomputed,
    mark_saved,
    runs_in_eagers_backward,
)
from ..._compat.tensors.examples import example_size
from ...ir.target import Targets
from ..editing import Inserter, arguments, example
from ..linear import NotLinear, copy_with, descendants, is_linear
from .chunks import IN_CHUNKS, candidate_heads, large_losses
from .likelihoods import detach_total_weight, wide_type
from .reach import METADATA_READERS, Ending, HeadReach, find_reach, move_behind
from .rows import is_one

aten = torch.ops.aten

# In the `meta` of backward's input for the gradient of returned logits, which few callers give.
SELDOM_GIVEN = "firesteel_seldom_given"


def plan_heads(joint: Graph, targets: Targets) -> set[Node]:
    """Mark the heads that run in chunks, so that neither half holds their logits.

    Returns the nodes that their loops will compute.
    """
    if not (candidates := candidate_heads(joint)):
        return set()
    given = [x for x in joint.find_nodes(op="placeholder") if is_gradient_input(x)]
    gradients = frozenset(descendants(given))
    looped: set[Node] = set()
    heads = [head for head in candidates if head not in gradients]
    for first in [found.head for found in large_losses(heads, targets, gradients)]:
        # An earlier head's rewrite has added nodes.
        reach = find_reach(first, descendants(given))
        if reach is None or not looped.isdisjoint(reach.inside) or not _saves_memory(reach):
            continue
        first.meta[IN_CHUNKS] = True
        optional = [x for x in given if _is_gradient_of_logits(x, reach)]
        for node in optional:
            node.meta[SELDOM_GIVEN] = True
        _compute_early(reach, [x for x in given if x not in optional], optional)
        joint.eliminate_dead_code()
        reach = find_reach(first, descendants(given)) or reach
        _keep_logits_unsaved(reach, descendants(given))
        looped.update(reach.inside)
    return looped


def _saves_memory(reach: HeadReach) -> bool:
    """Tell whether the logits outweigh a float32 sum for the gradient of a half-type weight."""
    weight = arguments(reach.head)[-1]
    while weight.target in (aten.t.default, aten.constant_pad_nd.default, aten._to_copy.default):
        weight = arguments(weight)[0]
    if Ending.PRODUCT_OVER_ROWS not in reach.endings.values() or example(weight).itemsize > 2:
        return True
    # Whole logits that the caller gets are also copied, and have a gradient of zeros.
    copies = 3 if any(map(reach.is_wide, reach.exposed())) else 1
    depth = example_size(example(arguments(reach.head)[-1]).size(0))
    return 2 * copies * example_size(reach.row_count) >= 4 * depth


def _is_gradient_of_logits(given: Node, reach: HeadReach) -> bool:
    is_returned = any(map(reach.is_wide, reach.exposed()))
    is_large = 8 * example_size(example(given).numel()) > example_size(example(reach.head).numel())
    return is_returned and is_large and not descendants([given]).isdisjoint(reach.inside)


def _keep_logits_unsaved(reach: HeadReach, gradients: Collection[Node]) -> None:
    for node in reach.inside:
        if reach.is_wide(node) and node not in gradients:
            mark_recomputed(node)
            for size in node.users:
                if size.target in METADATA_READERS and isinstance(example(size), torch.SymInt):
                    mark_saved(size)


def _compute_early(reach: HeadReach, given: list[Node], optional: list[Node]) -> None:
    flowing = descendants(given)
    results = [x for x in (*reach.exposed(), *reach.endings) if x in flowing]
    # A checkpoint asks for the least to be kept. Unscaled, float16 gradients would underflow.
    has_float16 = any(example(x).dtype is torch.float16 for x in reach.inside if reach.is_wide(x))
    if not results or has_float16 or runs_in_eagers_backward(reach.head):
        return
    seldom = descendants(optional)
    if (scale := _common_scale(results, flowing, seldom, reach)) is None or scale in seldom:
        return
    either = descendants([scale, *optional])
    chain = sorted(_ancestors(results, either) - {scale, *optional})
    for node, ending in reach.endings.items():
        if ending is Ending.LIKELIHOOD:
            detach_total_weight(node)
    value = example(scale)
    one = Inserter(reach.head, like=scale).call(
        aten.ones.default, [1] * value.dim(), dtype=value.dtype, device=value.device
    )
    try:
        early = copy_with(chain, {scale: one, **dict.fromkeys(optional)})
        rest = copy_with(chain, {scale: None, **{x: x for x in optional}})
    except NotLinear:
        return
    for node in results:
        unit, insert = early[node], Inserter(node)
        assert unit is not None
        move_behind([unit], reach.head)
        mark_saved(unit)
        factor = insert.call(aten.view.default, scale, []) if value.dim() else scale
        dtype = example(node).dtype
        total = insert.call(aten.mul.Tensor, insert.cast(unit, wide_type(dtype)), factor)
        if (other := rest[node]) is not None:
            total = insert.call(aten.add.Tensor, total, other)
        total = insert.cast(total, dtype)
        node.replace_all_uses_with(insert.laid_out_as(total, example(node)))


def _common_scale(
    results: list[Node], flowing: set[Node], seldom: set[Node], reach: HeadReach
) -> Node | None:
    """Find the earliest single number that all these results are multiples of.

    `flowing` has the gradients to follow, and those only in `seldom` count as zero. What lies
    between must be able to run ahead of the head. The earliest number is most often exactly 1.
    """
    order = {node: at for at, node in enumerate(reach.head.graph.nodes)}
    seen, gradients = set(results), flowing | seldom
    frontier = sorted((-order[node], node) for node in results)
    found = None
    while frontier:
        _, node = heapq.heappop(frontier)
        is_ours = node in reach.inside or node in reach.endings
        if not frontier and not is_ours and _is_number(node):
            found = node
        others = [x for x in node.all_input_nodes if x not in gradients]
        if not is_linear(node, gradients) or any(
            x in reach.late or x in reach.endings or (x in reach.inside and not is_ours)
            for x in others
        ):
            break
        for source in [x for x in node.all_input_nodes if x in flowing and x not in seen]:
            seen.add(source)
            heapq.heappush(frontier, (-order[source], source))
    return found


def _is_number(node: Node) -> bool:
    value = example(node)
    return isinstance(value, torch.Tensor) and all(map(is_one, value.shape))


def _ancestors(nodes: list[Node], among: Collection[Node]) -> set[Node]:
    found = set(waiting := list(nodes))
    while waiting:
        sources = [x for x in waiting.pop().all_input_nodes if x in among and x not in found]
        found.update(sources)
        waiting += sources
    return found
