"""Cutting where DTensors cross, for models that hand nothing else from layer to layer."""

from collections.abc import Sequence
from typing import Any

from .._compat.distributed.sharded import is_dtensor, local_of
from .._compat.dynamo import nodes
from ..aot import CompiledBlock
from .flat import FlatGraph, storages_in
from .pieces import Piece


def able_to_cross(flat: FlatGraph) -> set[int]:
    """The computed DTensors that are no views, have a fixed layout and await no reduction."""
    if len(flat.order.modes) > 1 or not any(map(is_dtensor, flat.order.row_examples)):
        return set()
    found, seen = set(), set[int]()
    for value, x in enumerate(flat.examples):
        storages = storages_in(local_of(x) if is_dtensor(x) else x)
        is_new = value >= len(flat.order.leaves) and seen.isdisjoint(storages)
        if is_new and is_dtensor(x) and _is_simple(x):
            found.add(value)
        seen.update(storages)
    return found


def _is_simple(x: Any) -> bool:
    local = local_of(x)
    return (
        type(local) is nodes.PlainExample
        and not any(placement.is_partial() for placement in x.placements)
        and all(not nodes.has_symbolic_sizes(part) and part.is_contiguous() for part in (x, local))
        and not (local.is_conj() or local.is_neg())
    )


def gradients_fit(
    pieces: Sequence[tuple[FlatGraph, Piece]], blocks: Sequence[CompiledBlock]
) -> bool:
    """Whether each DTensor that crosses gets a gradient with its own placements.

    A block's backward is traced for such a gradient, and redistributes any other. The cut would
    then add a collective that a rank which cut elsewhere never joins.
    """
    for (flat, piece), block in zip(pieces, blocks):
        first = len(flat.order.leaves)
        values, found = piece.boundary.values, block.gradient_placements
        found = found[len(piece.boundary.sizes) :]
        for position, value in enumerate(values):
            x = flat.examples[value]
            if value < first or not is_dtensor(x) or not x.requires_grad:
                continue
            if len(found) != len(values) or found[position] != x.placements:
                return False
    return True
