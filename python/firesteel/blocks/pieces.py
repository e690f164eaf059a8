"""Cutting a graph into pieces, and sorting those into blocks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch.fx import GraphModule, Node

from .._compat.dynamo import nodes
from .boundary import Boundaries, Boundary
from .flat import FlatGraph
from .safety import Limits


@dataclass(frozen=True, slots=True)
class Piece:
    start: int
    end: int
    inputs: list[int]
    boundary: Boundary
    # The rows that it returns, counted from `start`, and those of them that later pieces read.
    outputs: tuple[int, ...]
    feeds: tuple[int, ...]
    # Compares equal for pieces of one graph that are the same function of like inputs.
    form: Hashable
    wiring: bytes

    @property
    def block(self) -> Hashable:
        return self.form, self.outputs


def cut(gm: GraphModule, flat: FlatGraph, limits: Limits, boundaries: Boundaries) -> list[Piece]:
    """The pieces in order, or none if the graph is best left whole."""
    if not limits.may_cut or not _returns_flat_tuple(gm):
        return []
    repeats = flat.table.find_repeats(
        [call.kind for call in flat.calls], boundaries.tints(), limits.pinned, limits.together
    )
    repeats = [rows for rows in repeats if not _convolves_on_a_gpu(flat, *rows)]
    if not repeats:
        return []
    cuts = sorted({0, len(flat.labels), *itertools.chain.from_iterable(repeats)})
    pieces = [_piece(flat, boundaries, *rows) for rows in itertools.pairwise(cuts)]
    pieces = _join_lone_pieces(flat, boundaries, _share_outputs(flat, pieces))
    is_usable = len(pieces) > 1 and all(piece.boundary.is_complete for piece in pieces)
    return pieces if is_usable else []


def whole(flat: FlatGraph, boundaries: Boundaries) -> Piece:
    """The graph as one piece, which reads every leaf."""
    leaves = list(range(len(flat.order.leaves)))
    piece = _piece(flat, boundaries, 0, len(flat.labels))
    return replace(piece, inputs=leaves, boundary=boundaries.of(leaves))


def _convolves_on_a_gpu(flat: FlatGraph, start: int, end: int) -> bool:
    """Images lie as traced at a cut, and cuDNN is much quicker if they stay channels-last."""
    return any(
        flat.calls[flat.labels[row]].name == "conv2d" and flat.order.row_examples[row].is_cuda
        for row in range(start, end)
    )


def _returns_flat_tuple(gm: GraphModule) -> bool:
    (outputs,) = gm.graph.output_node().args
    return isinstance(outputs, (tuple, list)) and all(
        isinstance(output, (Node, int, float, str, type(None))) for output in outputs
    )


def _piece(flat: FlatGraph, boundaries: Boundaries, start: int, end: int) -> Piece:
    inputs, feeds, results, wiring = flat.table.piece(start, end)
    boundary = boundaries.of(inputs)
    form = (tuple(flat.labels[start:end]), wiring, boundary.texts)
    outputs = tuple(sorted({*feeds, *results}))
    return Piece(start, end, inputs, boundary, outputs, tuple(feeds), form, wiring)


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
    flat: FlatGraph, boundaries: Boundaries, pieces: Sequence[Piece]
) -> list[Piece]:
    """A cut between two pieces that occur once each gains nothing."""
    counts = Counter(piece.block for piece in pieces)
    joined = []
    for is_lone, group in itertools.groupby(pieces, lambda piece: counts[piece.block] == 1):
        neighbours = list(group)
        if is_lone and len(neighbours) > 1:
            joined.append(_piece(flat, boundaries, neighbours[0].start, neighbours[-1].end))
        else:
            joined.extend(neighbours)
    return joined
