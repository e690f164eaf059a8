"""How the elements of a tensor belong to the rows of a head, and moving between the two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..editing import Inserter, example
from ..metadata import same_sizes
from ..strides import is_contiguous

aten = torch.ops.aten

Size = int | torch.SymInt
Sizes = tuple[Size, ...]


@dataclass(frozen=True, slots=True, eq=False)
class RowSlice:
    """The rows, arranged as `before`, were sliced along a dim."""

    before: Sizes
    after: Sizes
    dim: int
    bounds: tuple[Node | int | None, ...]  # Start, end and step.


@dataclass(frozen=True, slots=True, eq=False)
class RowTurn:
    """The rows, arranged as `before`, were permuted."""

    before: Sizes
    after: Sizes
    order: tuple[int, ...]


RowMove = RowSlice | RowTurn


@dataclass(frozen=True, slots=True, eq=False)
class RowMap:
    """Without its class dim, a tensor's elements in order are the head's rows after `moves`."""

    class_dim: int | None  # None if it has one element for each row.
    moves: tuple[RowMove, ...] = ()

    def along(self, class_dim: int | None) -> "RowMap":
        return RowMap(class_dim, self.moves)

    def row_sizes(self, shape: Sequence[Size]) -> Sizes:
        return tuple(size for dim, size in enumerate(shape) if dim != self.class_dim)

    def width(self, shape: Sequence[Size]) -> Size:
        return 1 if self.class_dim is None else shape[self.class_dim]

    def has_same_rows(self, other: "RowMap") -> bool:
        return len(self.moves) == len(other.moves) and all(map(same_move, self.moves, other.moves))


def is_one(size: Size) -> bool:
    return statically_known_true(size == 1)


def same_move(first: RowMove, second: RowMove) -> bool:
    if not same_sizes((*first.before, *first.after), (*second.before, *second.after)):
        return False
    if isinstance(first, RowTurn) or isinstance(second, RowTurn):
        return getattr(first, "order", None) == getattr(second, "order", None)
    return first.dim == second.dim and same_sizes(_start_and_step(first), _start_and_step(second))


def _start_and_step(move: RowSlice) -> list[Size]:
    start, _, step = (example(x) if isinstance(x, Node) else x for x in move.bounds)
    return [start or 0, step or 1]


def as_matrix(insert: Inserter, node: Node, shape: Sequence[Size], rows: RowMap) -> Node:
    """Lay out a tensor that broadcasts to `shape` with a row for each of the head's.

    Rows that were sliced away are zero.
    """
    own = (1,) * (len(shape) - example(node).dim()) + tuple(example(node).shape)
    width = rows.width(own)
    sizes = [width if dim == rows.class_dim else size for dim, size in enumerate(shape)]
    node = insert.call(aten.expand.default, node, sizes)
    if rows.class_dim is not None:
        others = [dim for dim in range(len(shape)) if dim != rows.class_dim]
        node = insert.call(aten.permute.default, node, [*others, rows.class_dim])
    arranged = rows.row_sizes(shape)
    for move in reversed(rows.moves):
        node, arranged = reshaped(insert, node, (*move.after, width)), move.before
        if isinstance(move, RowTurn):
            back = [move.order.index(dim) for dim in range(len(move.order))]
            node = insert.call(aten.permute.default, node, [*back, len(back)])
        else:
            whole = [*arranged, width]
            node = insert.call(aten.slice_backward.default, node, whole, move.dim, *_ends(move))
    return reshaped(insert, node, (math.prod(arranged), width))


def from_matrix(insert: Inserter, matrix: Node, shape: Sequence[Size], rows: RowMap) -> Node:
    """Undo `as_matrix`."""
    node, width = matrix, rows.width(shape)
    for move in rows.moves:
        node = reshaped(insert, node, (*move.before, width))
        if isinstance(move, RowTurn):
            node = insert.call(aten.permute.default, node, [*move.order, len(move.order)])
        else:
            node = insert.call(aten.slice.Tensor, node, move.dim, *move.bounds)
    if rows.class_dim is None:
        return reshaped(insert, node, shape)
    node = reshaped(insert, node, (*rows.row_sizes(shape), width))
    order = list(range(len(shape) - 1))
    order.insert(rows.class_dim, len(shape) - 1)
    return insert.call(aten.permute.default, node, order)


def reshaped(insert: Inserter, node: Node, sizes: Sequence[Size]) -> Node:
    """Give a contiguous tensor of these sizes with the same elements in the same order."""
    if not is_contiguous(example(node)):
        node = insert.contiguous_copy(node)
    if same_sizes(example(node).shape, sizes):
        return node
    return insert.call(aten.view.default, node, list(sizes))


def _ends(move: RowSlice) -> tuple[Node | int | None, ...]:
    start, end, step = move.bounds
    return start or 0, torch.iinfo(torch.int64).max if end is None else end, step
