"""Which ops work on each row by itself, and where the rows of their results lie."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import Node

from ..._compat.ops.operators import is_operator
from ..._compat.tensors.examples import example_size, storage_of
from ..editing import ALIASES, argument, arguments, example
from ..metadata import same_sizes
from .rows import RowMap, RowMove, RowSlice, RowTurn, Size, is_one, same_move

aten = torch.ops.aten

Known = Mapping[Node, RowMap]

RESHAPES = (
    *ALIASES,
    *(aten.view.default, aten._unsafe_view.default, aten.clone.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
TURNS = (aten.t.default, aten.transpose.int, aten.permute.default)
# Each has an argument `dim`, and its result has the shape of its first argument.
ALONG_CLASSES = (
    *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
    *(aten._softmax.default, aten._softmax_backward_data.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
)
REDUCTIONS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.logsumexp.default),
    *(aten.amax.default, aten.amin.default, aten.argmax.default, aten.max.dim),
)
LIKELIHOODS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
LIKELIHOOD_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_MAPS = (
    *(aten._to_copy.default, aten.expand.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)


def rows_of(node: Node, known: Known) -> RowMap | None:
    """Map the rows of a node that reads `known` ones. None if it mixes rows, or might."""
    sources = [known[x] for x in node.all_input_nodes if x in known]
    if not all(sources[0].has_same_rows(other) for other in sources[1:]):
        return None
    if node.target is operator.getitem:
        return sources[0]
    if node.target is not aten.max.dim and storage_of(node.meta.get("val")) is None:
        return None
    rule = _RULES.get(node.target) or (_mapped if is_map(node) else None)
    return rule(node, known) if rule else None


def is_map(node: Node) -> bool:
    """Tell whether each element of the result comes from those at its place, after broadcasting."""
    target = node.target
    if not is_operator(target) or storage_of(node.meta.get("val")) is None:
        return False
    if target in _MAPS:
        return bool(example(node).device == example(node.args[0]).device)
    is_pointwise = torch.Tag.pointwise in target.tags and target.namespace == "aten"
    return is_pointwise and torch.Tag.nondeterministic_seeded not in target.tags


def after_reshape(rows: RowMap, old: Sequence[Size], new: Sequence[Size]) -> RowMap | None:
    if rows.class_dim is None or is_one(old[rows.class_dim]):
        return rows.along(None)
    ahead, behind = math.prod(old[: rows.class_dim]), math.prod(old[rows.class_dim + 1 :])
    for dim, size in enumerate(new):
        is_in_place = same_sizes([math.prod(new[dim + 1 :])], [behind]) or same_sizes(
            [math.prod(new[:dim])], [ahead]
        )
        if is_in_place and same_sizes([size], [old[rows.class_dim]]):
            return rows.along(dim)
    return None


def only_dim(node: Node) -> int | None:
    """Find the one dim of its first argument that a node works along."""
    dims = argument(node, "dim")
    dims = dims if isinstance(dims, list | tuple) else [dims]
    rank = example(node.args[0]).dim()
    return dims[0] % rank if len(dims) == 1 and isinstance(dims[0], int) and rank else None


def picks_from_each_row(node: Node) -> bool:
    """Tell whether an `index` or `index_put` is at `[arange(len(x)), classes]` of a matrix."""
    matrix, indices = example(node.args[0]), arguments(node)[1]
    if matrix.dim() != 2 or len(indices) != 2 or None in indices:
        return False
    return indices[0].target is aten.arange.default and all(
        example(x).dtype is torch.int64
        and example(x).device == matrix.device
        and same_sizes(example(x).shape, matrix.shape[:1])
        for x in indices
    )


def _padded_shape(node: Node, rank: int) -> tuple[Size, ...]:
    return (1,) * (rank - example(node).dim()) + tuple(example(node).shape)


def _mapped(node: Node, known: Known) -> RowMap | None:
    shape = example(node).shape
    class_dims: set[int] = set()
    sources = [x for x in node.all_input_nodes if x in known]
    for source in sources:
        own, class_dim = _padded_shape(source, len(shape)), known[source].class_dim
        class_dims.update(d for d in range(len(shape)) if not same_sizes([own[d]], [shape[d]]))
        if class_dim is not None:
            class_dims.add(class_dim + len(shape) - example(source).dim())
    if len(class_dims) > 1:
        return None
    class_dim = next(iter(class_dims), None)
    # To a tensor with one element for each row, a dim that holds rows cannot be the classes.
    narrow = [x for x in sources if known[x].class_dim is None]
    if class_dim is not None and not all(
        is_one(_padded_shape(x, len(shape))[class_dim]) for x in narrow
    ):
        return None
    return known[sources[0]].along(class_dim)


def _reshaped(node: Node, known: Known) -> RowMap | None:
    (source,) = [x for x in node.all_input_nodes if x in known]
    return after_reshape(known[source], example(source).shape, example(node).shape)


def _turned(node: Node, known: Known) -> RowMap | None:
    source, *dims = arguments(node)
    rows, shape = known[source], example(source).shape
    order = list(range(len(shape)))
    if node.target is aten.permute.default:
        order = [dim % len(shape) for dim in dims[0]]
    elif len(shape) > 1:
        first, second = dims or (0, 1)
        order[first], order[second] = order[second], order[first]
    class_dim = None if rows.class_dim is None else order.index(rows.class_dim)
    moved = [dim for dim in order if dim != rows.class_dim and not is_one(shape[dim])]
    if moved == (ranked := sorted(moved)):
        return rows.along(class_dim)
    before, after = (tuple(shape[dim] for dim in dims) for dims in (ranked, moved))
    back = RowTurn(after, before, tuple(map(moved.index, ranked)))
    if rows.moves and same_move(rows.moves[-1], back):
        return RowMap(class_dim, rows.moves[:-1])
    turn = RowTurn(before, after, tuple(map(ranked.index, moved)))
    return RowMap(class_dim, (*rows.moves, turn))


def _row_slice(node: Node, rows: RowMap, whole: Node, part: Node) -> RowMove:
    dim = argument(node, "dim") % example(whole).dim()
    dim -= rows.class_dim is not None and rows.class_dim < dim
    bounds = tuple(argument(node, name) for name in ("start", "end", "step"))
    before, after = (rows.row_sizes(example(x).shape) for x in (whole, part))
    return RowSlice(before, after, dim, bounds)


def _sliced(node: Node, known: Known) -> RowMap | None:
    """Cover a slice and its gradient, which takes the last slice back."""
    source = arguments(node)[0]
    rows = known[source]
    if same_sizes(example(source).shape, example(node).shape):
        return rows
    if only_dim(node) == rows.class_dim:
        return rows if _has_fixed_widths(node, rows) else None
    if node.target is aten.slice.Tensor:
        return RowMap(rows.class_dim, (*rows.moves, _row_slice(node, rows, source, node)))
    undoes = rows.moves and same_move(rows.moves[-1], _row_slice(node, rows, node, source))
    return RowMap(rows.class_dim, rows.moves[:-1]) if undoes else None


def _padded(node: Node, known: Known) -> RowMap | None:
    source, padding, *_ = arguments(node)
    rows = known[source]
    is_last = rows.class_dim == example(source).dim() - 1
    return rows if is_last and not any(padding[2:]) and _has_fixed_widths(node, rows) else None


def _has_fixed_widths(node: Node, rows: RowMap) -> bool:
    widths = [rows.width(example(x).shape) for x in (node, node.args[0])]
    bounds = node.args[2:] if node.target is aten.slice_backward.default else node.args[1:]
    return all(type(width) is int for width in widths) and not any(
        isinstance(x, Node) for x in bounds
    )


def _fits(node: Node, known: Known, class_dim: int | None) -> RowMap | None:
    """Check that all its tensors have the rows of the first, with classes along this dim."""
    tensors = [x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)]
    rows = next(known[x] for x in tensors if x in known).along(class_dim)
    first = example(tensors[0]).shape
    for x in tensors:
        shape = example(x).shape
        if class_dim is None or not same_sizes(rows.row_sizes(shape), rows.row_sizes(first)):
            return None
        has_other_dim = x in known and known[x].class_dim != class_dim
        if has_other_dim and not (known[x].class_dim is None and is_one(shape[class_dim])):
            return None
    return rows


def _along_classes(node: Node, known: Known) -> RowMap | None:
    return _fits(node, known, only_dim(node))


def _reduced(node: Node, known: Known) -> RowMap | None:
    rows = _fits(node, known, only_dim(node))
    return rows and rows.along(None)


def _picked(node: Node, known: Known) -> RowMap | None:
    rows = known.get(arguments(node)[0])
    fits = rows is not None and rows.class_dim == 1 and picks_from_each_row(node)
    return rows.along(None) if rows and fits else None


def _likelihood_gradient(node: Node, known: Known) -> RowMap | None:
    gradient, scores, labels, *others = arguments(node)
    rows = known.get(scores)
    is_per_row = all(known[x].class_dim is None for x in (gradient, labels) if x in known)
    shares_rest = not any(isinstance(x, Node) and x in known for x in others)
    return rows if rows and rows.class_dim == 1 and is_per_row and shares_rest else None


def is_wide(shape: Sequence[Size], rows: RowMap, classes: Size) -> bool:
    """Tell whether a tensor is of about the logits' size."""
    return 8 * example_size(rows.width(shape)) > example_size(classes)


_RULES: dict[object, Callable[[Node, Known], RowMap | None]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(TURNS, _turned),
    **dict.fromkeys((aten.slice.Tensor, aten.slice_backward.default), _sliced),
    **dict.fromkeys((*ALONG_CLASSES, aten.gather.default), _along_classes),
    **dict.fromkeys(REDUCTIONS, _reduced),
    **dict.fromkeys(LIKELIHOOD_GRADIENTS, _likelihood_gradient),
    aten.constant_pad_nd.default: _padded,
    aten.index.Tensor: _picked,
}
