"""Splits a block as its price says, and notes what it keeps and what else it could."""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._compat.aot.partition import Halves, input_position, output_positions
from ..._compat.tensors.examples import storage_of
from ..._compat.tensors.portable import Portable
from ...graph.editing import arguments, example
from ...ir.target import Targets
from .cuts import CutFinder, packed_bytes, saved_bytes
from .ways import Kept, Way, Ways

# At this price a byte outweighs any recomputation.
_HIGHEST_PRICE = float(1 << 30)
_MOST_CUTS = 16


class _Point(NamedTuple):
    size: int
    cost: float


class Survey:
    """One block's part in a budget. `sizes` are its symbolic sizes, as guards list them."""

    def __init__(self, price: float | None, sizes: Sequence[torch.SymInt], targets: Targets):
        self.price = price
        self.ways: Ways | None = None
        self._sizes, self._targets = sizes, targets
        self._cuts: list[tuple[float | None, float, list[Node]]] = []

    def choose(
        self, joint: Graph, free: Collection[Node], halves: Halves, usual: list[Node]
    ) -> list[Node]:
        """Give the nodes to save. `usual` are those that a block saves without a budget."""
        finder = CutFinder(joint, halves, free, self._targets)
        if self.price is not None:
            return finder.saved_at(self.price) or usual
        saved, cost = finder.outcome(usual)
        self._cuts = [(None, cost, saved), *_frontier(finder, _Point(finder.size_of(saved), cost))]
        return usual

    def finish(
        self, joint: Graph, forward: Graph, first_saved: int, copied: Collection[int | None]
    ) -> None:
        """Note the ways. Under a price, a tensor in a `copied` storage is saved as a copy."""
        saved = arguments(forward.output_node())[0][first_saved:]
        kept = self._kept([x for x in saved if isinstance(x, Node)], forward, (), saved_bytes)
        choices = [
            Way(
                price,
                cost,
                kept if price is None else self._kept(nodes, joint, copied, packed_bytes),
            )
            for price, cost, nodes in self._cuts
        ]
        outputs = {
            position: Portable.of(saved_bytes(node), self._sizes)
            for node, position in output_positions(forward)
        }
        self.ways = Ways(kept, outputs, tuple(choices))

    def _kept(
        self,
        saved: Iterable[Node],
        graph: Graph,
        copied: Collection[int | None],
        count: Callable[[Node], int | torch.SymInt],
    ) -> Kept:
        inputs = {_home(x): x for x in graph.find_nodes(op="placeholder") if _is_tensor(x)}
        outputs = {_home(node): position for node, position in output_positions(graph)}
        own: int | torch.SymInt = 0
        kept_inputs, kept_outputs = [], []
        for home, node in {_home(x): x for x in saved if _is_tensor(x)}.items():
            position = input_position(inputs[home]) if home in inputs else None
            if home in copied or (position is None and home not in outputs):
                own += count(node)
            elif position is not None:
                kept_inputs.append((position, Portable.of(saved_bytes(inputs[home]), self._sizes)))
            else:
                kept_outputs.append(outputs[home])
        return Kept(Portable.of(own, self._sizes), tuple(kept_inputs), tuple(kept_outputs))


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _home(node: Node) -> int | Node:
    return storage_of(example(node)) or node


def _frontier(finder: CutFinder, usual: _Point) -> list[tuple[float, float, list[Node]]]:
    """Find cuts that keep less than the usual one, each the cheapest for what it keeps.

    The price at which two cuts tie leads to one between them, if there is any.
    """
    found: dict[int, tuple[float, float, list[Node]]] = {}

    def cut_at(price: float) -> _Point | None:
        if (chosen := finder.saved_at(price)) is None:
            return None
        saved, cost = finder.outcome(chosen)
        if (size := finder.size_of(saved)) < usual.size:
            found.setdefault(size, (price, cost, saved))
        return _Point(size, cost)

    if (least := cut_at(_HIGHEST_PRICE)) is None or least.size >= usual.size:
        return []
    gaps = [(least.size - usual.size, least, usual)]
    for _ in range(_MOST_CUTS):
        if not gaps:
            break
        _, small, large = heapq.heappop(gaps)
        price = max(small.cost - large.cost, 1) / (large.size - small.size)
        middle = cut_at(price)
        # The usual cut has other rules. It may beat all of these near it, and so hide them.
        if large is usual and middle and middle.size <= small.size:
            middle = cut_at(price / 2)
        if middle and small.size < middle.size and (middle.size < large.size or large is usual):
            for low, high in ((small, middle), (middle, large)):
                if low.size < usual.size:
                    heapq.heappush(gaps, (low.size - min(high.size, usual.size), low, high))
    return [*found.values()]
