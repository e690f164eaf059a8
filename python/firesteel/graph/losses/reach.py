"""Finds all that follows from a head row by row, and where that ends."""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch.fx import Graph, Node

from ..._compat.ops.operators import is_operator, schema_of
from ..._compat.tensors.examples import storage_of
from ..editing import argument, arguments, example
from ..metadata import storages_of
from .rows import RowMap, Size, is_one
from .rules import ALONG_CLASSES, LIKELIHOODS, RESHAPES, Known, is_map, is_wide, rows_of

aten = torch.ops.aten

# These look at their first argument's sizes or type, and not at its elements.
METADATA_READERS = (
    *(aten.sym_size.int, aten.sym_numel.default),
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_empty.default, aten.new_full.default),
)
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default)


class Ending(Enum):
    """A node that reads rows as large as the logits', and gives something much smaller."""

    PRODUCT_BY_ROW = auto()  # As the gradient of the head's input.
    PRODUCT_OVER_ROWS = auto()  # As that of its weight.
    SUM_OVER_ROWS = auto()  # As that of its bias.
    LIKELIHOOD = auto()


@dataclass(slots=True)
class HeadReach:
    head: Node
    inside: dict[Node, RowMap] = field(default_factory=dict)
    endings: dict[Node, Ending] = field(default_factory=dict)
    # Later nodes that cannot run ahead of the head: they use its results, or have an effect.
    late: set[Node] = field(default_factory=set)

    @property
    def row_count(self) -> Size:
        return example(self.head).size(0)

    @property
    def class_count(self) -> Size:
        return example(self.head).size(1)

    def is_wide(self, node: Node) -> bool:
        rows = self.inside[node]
        return rows.class_dim is not None and is_wide(example(node).shape, rows, self.class_count)

    def outside_users(self, node: Node) -> list[Node]:
        return [
            user
            for user in node.users
            if user not in self.inside
            and user not in self.endings
            and user.target not in METADATA_READERS
        ]

    def exposed(self) -> list[Node]:
        """List the nodes inside whose elements are read outside."""
        return [node for node in self.inside if self.outside_users(node)]

    def alone_reads(self, node: Node) -> bool:
        """Tell whether a tensor from elsewhere leads nowhere but here, by steps within its rows."""
        waiting, seen = [node], {node}
        while waiting:
            for user in waiting.pop().users:
                if user in self.inside or user in seen or user.target in METADATA_READERS:
                    continue
                if not (is_map(user) or user.target in (*RESHAPES, *ALONG_CLASSES)):
                    return False
                seen.add(user)
                waiting.append(user)
        return True

    def is_loss(self) -> bool:
        targets = {node.target for node in self.inside}
        has_log = not targets.isdisjoint((aten._log_softmax.default, aten.logsumexp.default))
        is_by_hand = aten.log.default in targets and not targets.isdisjoint(
            (aten.exp.default, aten._softmax.default)
        )
        return has_log or is_by_hand


def heads_in(graph: Graph) -> list[Node]:
    """List the matmuls that could be heads, in order."""
    found = [
        node
        for target in (aten.mm.default, aten.addmm.default)
        for node in graph.find_nodes(op="call_function", target=target)
        if all(storage_of(x.meta.get("val")) is not None for x in (node, *node.all_input_nodes))
        and example(node).is_floating_point()
    ]
    return sorted(found)


def find_reach(head: Node, gradients: Collection[Node] = ()) -> HeadReach | None:
    """Follow a head's rows. None if anything as large as the logits has to be whole.

    The graph may return one such tensor. In a joint graph, `gradients` are the nodes that depend
    on an output's gradient; those may wait for results of forward.
    """
    reach = HeadReach(head, {head: RowMap(1)})
    node, changed = head, set[int | None]()
    while (node := node.next).op != "output":
        sources = node.all_input_nodes
        waits = any(x in reach.late or x in reach.endings for x in sources)
        waits |= bool(changed) and not changed.isdisjoint(_storages_read_by(node))
        if is_operator(node.target) and schema_of(node.target).is_mutable:
            changed |= _storages_read_by(node)
        read = [x for x in sources if x in reach.inside]
        if _is_total_weight(node, reach):
            continue
        if read and node.target not in METADATA_READERS:
            may_join = not waits or node in gradients
            if may_join and (rows := rows_of(node, reach.inside)):
                reach.inside[node] = rows
            elif may_join and (ending := _ending(node, read, reach)):
                reach.endings[node] = ending
            elif any(map(reach.is_wide, read)):
                return None
            else:
                reach.late.add(node)
        elif waits or _has_effect(node):
            reach.late.add(node)
    exposed = reach.exposed()
    whole = [node for node in exposed if reach.is_wide(node)]
    if len(whole) > 1 or any(node in gradients for node in whole) or _return_aliases(exposed):
        return None
    return reach


def _storages_read_by(node: Node) -> set[int | None]:
    return set(storages_of([x.meta.get("val") for x in node.all_input_nodes])) - {None}


def _is_total_weight(node: Node, reach: HeadReach) -> bool:
    """Tell the second result of a likelihood, which depends on the labels alone."""
    if node.target is not operator.getitem or node.args[1] != 1:
        return False
    return reach.endings.get(arguments(node)[0]) is Ending.LIKELIHOOD


def _has_effect(node: Node) -> bool:
    target = node.target
    if node.op != "call_function":
        return False
    if not is_operator(target):
        return getattr(target, "__module__", None) not in ("_operator", "math", "torch")
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return is_random or target.namespace not in ("aten", "prims") or node.is_impure()


def _return_aliases(nodes: Iterable[Node]) -> bool:
    """Tell whether the caller gets two of these in one storage. A loop would part them."""
    returned = [x for x in nodes if any(user.op == "output" for user in x.users)]
    return len({storage_of(example(x)) for x in returned}) < len(returned)


def _ending(node: Node, read: list[Node], reach: HeadReach) -> Ending | None:
    known = reach.inside
    if node.target in LIKELIHOODS:
        return Ending.LIKELIHOOD if _is_likelihood_by_row(node, known) else None
    if len(read) > 1 or not reach.is_wide(read[0]):
        return None
    rows, shape = known[read[0]], example(read[0]).shape
    if node.target in _SUMS:
        dims = node.target is aten.sum.dim_IntList and argument(node, "dim")
        kept = set(range(len(shape))) - {dim % len(shape) for dim in dims or range(len(shape))}
        sums_rows = all(dim == rows.class_dim or is_one(shape[dim]) for dim in kept)
        return Ending.SUM_OVER_ROWS if sums_rows and example(node).is_floating_point() else None
    if node.target is not aten.mm.default or rows.moves or node.args[0] is node.args[1]:
        return None
    summed_dim = 1 if node.args[0] is read[0] else 0
    return Ending.PRODUCT_BY_ROW if rows.class_dim == summed_dim else Ending.PRODUCT_OVER_ROWS


def _is_likelihood_by_row(node: Node, known: Known) -> bool:
    scores, labels, weight, *_ = arguments(node)
    has_classes = scores in known and known[scores].class_dim == 1
    return has_classes and labels not in known and weight not in known


def move_behind(nodes: Iterable[Node], anchor: Node) -> None:
    """Put these nodes right behind `anchor`, with all that they need and that comes later."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node > anchor:
            found.add(node)
            waiting += node.all_input_nodes
    for node in sorted(found, reverse=True):
        anchor.append(node)
