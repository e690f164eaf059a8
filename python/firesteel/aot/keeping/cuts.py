"""Finds what to save so that recomputation and memory together cost the least, as a minimum cut."""

import math
import operator
from collections.abc import Collection, Iterable

import networkx  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node

from ..._compat.aot.partition import Halves, may_be_saved, may_run_again
from ..._compat.tensors.examples import example_size, storage_of
from ...graph.flops import node_flops
from ...graph.losses.rules import is_map
from ...graph.metadata import storages_of
from ...ir.target import Targets
from ...pytree import tree_leaves
from .. import bits

# Capacities are whole numbers of this part of a byte's time, since a cut in floats can go wrong.
_UNIT = 1 << 20
# Later nodes cost up to this much more. Equal layers then change one by one, the first ones first.
_TILT = 0.02
# An input wins a tie, since the caller or another block may hold it in any case.
_INPUT_SHARE = 0.99


class CutFinder:
    """`free` are the inputs that take no memory to save."""

    def __init__(self, joint: Graph, halves: Halves, free: Collection[Node], targets: Targets):
        self._halves = halves
        self._nodes = [node for node in joint.nodes if node.op != "output"]
        free_storages = {storage_of(node.meta.get("val")) for node in free} - {None}
        self._bytes = {node: _bytes_to_save(node, free_storages) for node in self._nodes}
        self._costs = {
            node: _time_of(node, targets) * (1 + _TILT * at / len(self._nodes))
            for at, node in enumerate(self._nodes)
            if node in halves.forward and node.op == "call_function"
        }

    def saved_at(self, price: float) -> list[Node] | None:
        """Choose what to save if a byte costs `price`. None if no cut is allowed."""
        # A node's first half is behind the cut if backward computes it, its second if it has it.
        network = networkx.DiGraph()
        network.add_nodes_from(["forward", "backward"])
        places = {node: 2 * at for at, node in enumerate(self._nodes)}
        for node, computed in places.items():
            if node in self._halves.backward:
                network.add_edge(computed, "backward")
                continue
            if node in self._halves.results:
                network.add_edge(computed + 1, "backward")
            if may_run_again(node):
                network.add_edge(
                    "forward", computed, capacity=int(self._costs.get(node, 0) * _UNIT)
                )
            else:
                network.add_edge("forward", computed)
            if (size := self._bytes[node]) is None:
                network.add_edge(computed, computed + 1)
            else:
                # Between equals, a tensor is saved rather than a view of it.
                share = _INPUT_SHARE if node.op == "placeholder" else 1
                capacity = int(size * share * price * _UNIT) + 1 + _is_view(node)
                network.add_edge(computed, computed + 1, capacity=capacity)
            network.add_edges_from((computed + 1, places[x]) for x in node.users if x in places)
        try:
            _, (ahead, behind) = networkx.minimum_cut(network, "forward", "backward")
        except networkx.NetworkXUnbounded:
            return None
        return [node for node, at in places.items() if at in ahead and at + 1 in behind]

    def outcome(self, saved: Iterable[Node]) -> tuple[list[Node], float]:
        """Tell which of these backward reads, and what it costs to compute the rest again."""
        chosen, seen = set(saved), set(self._halves.results)
        waiting = list(seen)
        while waiting:
            if (node := waiting.pop()) not in chosen:
                waiting += [x for x in node.all_input_nodes if x not in seen]
                seen.update(node.all_input_nodes)
        used = [node for node in self._nodes if node in seen]
        cost = sum(self._costs.get(node, 0) for node in used if node not in chosen)
        return [node for node in used if node in chosen], cost

    def size_of(self, saved: Iterable[Node]) -> int:
        sizes = {storage_of(x.meta.get("val")) or x: self._bytes[x] or 0 for x in saved}
        return sum(sizes.values())


def saved_bytes(node: Node) -> int | torch.SymInt:
    """Count the memory that saving a tensor holds on to."""
    value = node.meta["val"]
    if node.op == "placeholder" or storage_of(value) is None:
        # An input may lie in a much larger storage, which its owner holds in any case.
        strides = value.stride() if storage_of(value) else [1] * value.dim()
        sizes = [size for size, step in zip(value.shape, strides) if example_size(step)]
        return math.prod(sizes) * value.itemsize
    return value.untyped_storage().nbytes()


def packed_bytes(node: Node) -> int | torch.SymInt:
    """Count as `saved_bytes` does, for a node of the joint graph, which may yet become bits."""
    return saved_bytes(node) // (1 if bits.packing_dim(node) is None else 8)


def _bytes_to_save(node: Node, free: set[int | None]) -> int | None:
    """Give None for what cannot be saved."""
    value = node.meta.get("val")
    if not may_be_saved(node) or isinstance(value, list | tuple):
        return None
    if not isinstance(value, torch.Tensor) or storage_of(value) in free:
        return 0
    return example_size(packed_bytes(node))


def _is_view(node: Node) -> bool:
    read = storages_of([source.meta.get("val") for source in node.all_input_nodes])
    return node.target is not operator.getitem and not {*read}.isdisjoint(
        storages_of(node.meta.get("val"))
    )


def _time_of(node: Node, targets: Targets) -> float:
    """Estimate how long a node takes, as the bytes that could be read in that time."""
    results = _tensors([node])
    if not results or node.target is operator.getitem or _is_view(node):
        return 0
    # A map is most often fused with a neighbour.
    moved = results if is_map(node) else [*results, *_tensors(node.all_input_nodes)]
    flops = example_size(node_flops(node) or 0)
    traffic = sum(example_size(x.numel()) * x.itemsize for x in moved)
    return traffic + flops / targets(results[0].device).flops_per_byte


def _tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return [x for x in values if isinstance(x, torch.Tensor)]
