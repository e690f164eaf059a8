"""Cutting a graph into pieces, and sorting those into blocks."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace

from torch.fx import GraphModule, Node

from .._compat.dynamo import nodes
from .boundary import Boundaries, Boundary
from .flat import FlatGraph
from .layers import call_layer, give_up, layer_call
from .safety import Limits, forbidden_cuts


@dataclass(frozen=True, slots=True)
class Piece:
    start: int
    end: int
    inputs: list[int]
    boundary: Boundary
    # The rows that it returns, counted from `start`, and those of them that later pieces read.
    outputs: tuple[int, ...]
    feeds: tuple[int, ...]
    # Those of them that no gradient comes back for. Only a call of a layer makes such a cut.
    detached: tuple[int, ...]
    # The rows that it gives channels-last, if it returns them.
    turnable: frozenset[int]
    # Compares equal for pieces of one graph that are the same function of like inputs.
    form: Hashable
    wiring: bytes

    @property
    def block(self) -> Hashable:
        return self.form, self.outputs, self.detached, self.turned

    @property
    def turned(self) -> tuple[int, ...]:
        return tuple(row for row in self.outputs if row in self.turnable)


def cut(
    gm: GraphModule,
    flat: FlatGraph,
    limits: Limits,
    boundaries: Boundaries,
    finds_repeats: bool = True,
    must_cut: bool = False,
) -> list[Piece]:
    """Give the pieces in order, or none if the graph stays whole. A layer's call is one."""
    if not limits.may_cut or not _returns_flat_tuple(gm) or not flat.labels:
        return []
    spans = _layer_spans(flat, limits) if must_cut else []
    if finds_repeats:
        kinds, pinned = [call.kind for call in flat.calls], [*limits.pinned, *limits.gradientless]
        spans += flat.table.find_repeats(kinds, boundaries.tints(), pinned, limits.together)
    if not spans and not must_cut:
        return []
    cuts = sorted({0, len(flat.labels), *itertools.chain.from_iterable(spans)})
    make = functools.partial(_piece, flat, boundaries, limits.gradientless)
    pieces = [make(*rows) for rows in itertools.pairwise(cuts)]
    pieces = _join_lone_pieces(flat, make, _share_outputs(flat, pieces))
    is_usable = (must_cut or len(pieces) > 1) and all(x.boundary.is_complete for x in pieces)
    return pieces if is_usable else []


def _layer_spans(flat: FlatGraph, limits: Limits) -> list[tuple[int, int]]:
    """Find the rows of each call of a layer: its node, and those that pick its results."""
    rows, spans = flat.order.rows, {}
    for start, node in enumerate(rows):
        if node.target is call_layer:
            picks = itertools.takewhile(
                node.users.__contains__, rows[start + 1 : start + 1 + len(node.users)]
            )
            spans[node] = start, start + 1 + len([*picks])
    forbidden = forbidden_cuts(flat, limits)
    stuck = {
        node: row for node, span in spans.items() for row in span if forbidden[row] is not None
    }
    if stuck:
        row = forbidden[next(iter(stuck.values()))]
        assert row is not None
        reason = f"the graph cannot be cut around it, for the sake of {rows[row].name}"
        give_up([*map(layer_call, stuck)], reason)
    return [*spans.values()]


def whole(flat: FlatGraph, boundaries: Boundaries) -> Piece:
    """Give the graph as one piece, which reads every leaf."""
    leaves = list(range(len(flat.order.leaves)))
    piece = _piece(flat, boundaries, (), 0, len(flat.labels))
    return replace(piece, inputs=leaves, boundary=boundaries.of(leaves))


def _returns_flat_tuple(gm: GraphModule) -> bool:
    (outputs,) = gm.graph.output_node().args
    return isinstance(outputs, (tuple, list)) and all(
        isinstance(output, (Node, int, float, str, type(None))) for output in outputs
    )


def _piece(
    flat: FlatGraph, boundaries: Boundaries, gradientless: Container[int], start: int, end: int
) -> Piece:
    inputs, feeds, results, wiring = flat.table.piece(start, end)
    boundary = boundaries.of(inputs)
    form = (tuple(flat.labels[start:end]), wiring, boundary.texts)
    outputs = tuple(sorted({*feeds, *results}))
    first = len(flat.order.leaves) + start
    detached = tuple(row for row in feeds if first + row in gradientless)
    own = (
        boundaries.turned.intersection(range(first, first + end - start))
        if boundaries.turned
        else ()
    )
    turnable = frozenset(value - first for value in own)
    return Piece(
        start, end, inputs, boundary, outputs, tuple(feeds), detached, turnable, form, wiring
    )


def _share_outputs(flat: FlatGraph, pieces: list[Piece]) -> list[Piece]:
    """Let a piece return what most of its like do, where the extra values do no harm.

    One that requires a gradient would: its gradient would be zeros where eager has none.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, piece in enumerate(pieces):
        alike[piece.form].append(index)
    pieces = pieces.copy()
    for indices in alike.values():
        ((usual, _),) = Counter(pieces[index].outputs for index in indices).most_common(1)
        for index in indices:
            piece = pieces[index]
            extra = [
                flat.order.row_examples[piece.start + row] for row in {*usual} - {*piece.outputs}
            ]
            harmless = all(type(x) is nodes.PlainExample and not x.requires_grad for x in extra)
            if extra and harmless and {*piece.outputs} <= {*usual}:
                pieces[index] = replace(piece, outputs=usual)
    return pieces


def _join_lone_pieces(
    flat: FlatGraph, make: Callable[[int, int], Piece], pieces: Sequence[Piece]
) -> list[Piece]:
    """Join neighbours that occur once each, since a cut between them gains nothing."""
    counts = Counter(piece.block for piece in pieces)
    joined = []

    def occurs_once(piece: Piece) -> bool:
        return counts[piece.block] == 1 and flat.order.rows[piece.start].target is not call_layer

    for is_lone, group in itertools.groupby(pieces, occurs_once):
        neighbours = list(group)
        if is_lone and len(neighbours) > 1:
            joined.append(make(neighbours[0].start, neighbours[-1].end))
        else:
            joined.extend(neighbours)
    return joined
