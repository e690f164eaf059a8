"""Writes what a loop does with one chunk of a head's rows, as a graph in which all is a matrix."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node, map_arg

from ..._compat.tensors.own_sizes import OwnSizes
from ..editing import Inserter, argument, arguments, example
from ..metadata import same_sizes
from ..provenance import inherited_meta
from ..strides import is_contiguous
from . import rules
from .likelihoods import NO_REDUCTION, wide_type
from .reach import HeadReach
from .rows import RowMap, Size, as_matrix, is_one, reshaped

aten = torch.ops.aten

_ZEROS = (aten.zeros.default, aten.new_zeros.default)


@dataclass(frozen=True, slots=True)
class LoopOperand:
    outer: Node
    inner: Node  # The body's placeholder.


class BodyWriter:
    """`outer` inserts what prepares the loop's operands. A `rows` of None leaves the count open."""

    def __init__(self, reach: HeadReach, outer: Inserter, rows: int | None, typical: int) -> None:
        self.graph = Graph()
        self.cut: list[LoopOperand] = []  # The body gets a chunk of the rows of each.
        self.shared: list[LoopOperand] = []
        self._reach, self._outer = reach, outer
        self._sizes = OwnSizes()
        self._rows = rows or self._sizes.fresh(typical)
        self._end = self.graph.output(())
        self._values: dict[Node, Node] = {}
        self._pieces: dict[object, Node] = {}
        self._matrices: dict[Node, Node] = {}
        self._wholes: dict[Node, Node] = {}
        self._origin = reach.head

    def call(self, target: Callable[..., object], *args: object, **kwargs: object) -> Node:
        return self._inserter().call(target, *args, **kwargs)

    def call_giving(self, value: object, target: Callable[..., object], *args: object) -> Node:
        return self._inserter().call_giving(value, target, *args)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return self._inserter().cast(node, dtype)

    def working_on(self, node: Node) -> None:
        """Have the next nodes count as coming from the same line as this one."""
        self._origin = node

    def placeholder(self, sizes: Sequence[Size], dtype: torch.dtype, like: Node) -> Node:
        """Add a contiguous input on the device of `like`."""
        own = [self._sizes.like(size) for size in sizes]
        return self._input(self._sizes.tensor(own, dtype, example(like).device))

    def chunk_placeholder(self, width: Size, dtype: torch.dtype, like: Node) -> Node:
        return self.placeholder([self._rows, width], dtype, like)

    def write_inside(self) -> None:
        for node, rows in self._reach.inside.items():
            self.working_on(node)
            self._values[node] = (
                self._product(node) if node is self._reach.head else self._op(node, rows)
            )

    def value(self, node: Node) -> Node:
        return self._values[node]

    def piece(self, node: Node, shape: Sequence[Size], rows: RowMap) -> Node:
        """Give the chunk of a tensor that broadcasts to `shape`. It may lack rows or columns."""
        if node in self._values:
            return self._values[node]
        if (key := (node, str(shape), rows.class_dim, rows.moves)) not in self._pieces:
            self._pieces[key] = self._new_piece(node, shape, rows)
        return self._pieces[key]

    def _new_piece(self, node: Node, shape: Sequence[Size], rows: RowMap) -> Node:
        value = example(node)
        if not isinstance(value, torch.Tensor) or not value.dim():
            return self.whole(node)
        own = (1,) * (len(shape) - value.dim()) + tuple(value.shape)
        if all(map(is_one, rows.row_sizes(own))):
            return self.whole(reshaped(self._outer, node, (1, rows.width(own))))
        is_large = not is_one(rows.width(own)) and same_sizes(value.shape, shape)
        if is_large and (computed := self._computed_here(node, rows)):
            return computed
        if _sums_classes(node, shape, rows):
            summed = self._full_piece(arguments(node)[0], rows.along(rules.only_dim(node)))
            return self.call(aten.sum.dim_IntList, summed, [1], True, **node.kwargs)
        return self.matrix(as_matrix(self._outer, node, shape, rows))

    def matrix(self, node: Node) -> Node:
        """Give the chunk of a matrix that has the head's rows."""
        if node not in self._matrices:
            value = example(node)
            inner = self._matrices[node] = self.chunk_placeholder(value.size(1), value.dtype, node)
            self.cut.append(LoopOperand(reshaped(self._outer, node, value.shape), inner))
        return self._matrices[node]

    def whole(self, node: Node) -> Node:
        """Give all of a tensor, or a number."""
        if node not in self._wholes:
            self._wholes[node] = self._shared(node)
        return self._wholes[node]

    def by_row(self, node: Node, rows: RowMap) -> Node:
        """Give the chunk, as a vector, of a tensor with one element for each row."""
        column = self._filled(self.piece(node, example(node).shape, rows.along(None)), 1)
        return self.call(aten.select.int, column, 1, 0)

    def without_dropped_rows(self, value: Node, node: Node, rows: RowMap) -> Node:
        """Zero the rows of `value` that are not among those of `node`."""
        shape = example(node).shape
        kind = {"dtype": torch.bool, "device": example(node).device}
        present = as_matrix(
            self._outer, self._outer.call(aten.ones.default, [], **kind), shape, rows
        )
        absent = self.call(aten.logical_not.default, self.matrix(present))
        return self.call(aten.masked_fill.Scalar, value, absent, 0)

    def likelihood(self, node: Node) -> Node:
        """Give each row's loss, as a column of a wide type."""
        scores, labels, weight, _, ignored = arguments(node)
        dtype = wide_type(example(scores).dtype)
        wide, width = self.cast(self._values[scores], dtype), example(scores).size(1)
        classes = self.by_row(labels, self._reach.inside[scores])
        # As a sum over the row, so that the gradient of the logits may take their place.
        kind = {"dtype": torch.int32, "device": example(wide).device}
        every = self.call(aten.arange.default, self._inserter().size(wide, 1), **kind)
        label = self.call(aten.unsqueeze.default, self.cast(classes, torch.int32), 1)
        picked = self.call(
            aten.masked_fill.Scalar, wide, self.call(aten.ne.Tensor, every, label), 0
        )
        both = self.call(
            aten.nll_loss_forward.default,
            self._filled(self.call(aten.sum.dim_IntList, picked, [1], True), width),
            classes,
            weight and self.cast(self.whole(weight), dtype),
            NO_REDUCTION,
            map_arg(ignored, self.whole),
        )
        return self.call(aten.unsqueeze.default, self.call(operator.getitem, both, 0), 1)

    def finish(self, inputs: Sequence[Node], results: Sequence[Node]) -> Graph:
        """Put the inputs in this order."""
        for node in reversed(inputs):
            if node is not (first := next(iter(self.graph.nodes))):
                first.prepend(node)
        self._end.args = (tuple(results),)
        return self.graph

    def _inserter(self) -> Inserter:
        return Inserter(self._end, meta=inherited_meta(self._origin), mode=self._sizes.mode)

    def _input(self, value: object) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(f"operand_{len(self.graph.nodes)}")
        node.meta["val"] = value
        return node

    def _shared(self, node: Node) -> Node:
        value = example(node)
        if not isinstance(value, torch.Tensor):
            inner = self._input(self._sizes.unknown(value))
        elif value.dim() == 2 and not is_contiguous(value) and is_contiguous(value.t()):
            is_turn = node.target is aten.t.default
            turned = arguments(node)[0] if is_turn else self._outer.call(aten.t.default, node)
            return self.call(aten.t.default, self.whole(turned))
        else:
            node = reshaped(self._outer, node, value.shape)
            inner = self.placeholder(value.shape, value.dtype, node)
        self.shared.append(LoopOperand(node, inner))
        return inner

    def _filled(self, value: Node, width: Size) -> Node:
        sizes = [self._rows, self._sizes.like(width)]
        is_full = same_sizes(example(value).shape, sizes)
        return value if is_full else self.call(aten.expand.default, value, sizes)

    def _product(self, head: Node) -> Node:
        *biases, left, right = arguments(head)
        pieces = [self.piece(bias, example(head).shape, RowMap(1)) for bias in biases]
        operands = *pieces, self.matrix(left), self.whole(right)
        return self.call(head.target, *operands, **head.kwargs)  # type: ignore[arg-type]

    def _computed_here(self, node: Node, rows: RowMap) -> Node | None:
        """Compute a large tensor that does not come from the head, such as a one-hot matrix."""
        value = example(node)
        if node.target in _ZEROS:
            zero = self.call(aten.zeros.default, [], dtype=value.dtype, device=value.device)
            return self._filled(zero, rows.width(value.shape))
        if node.target in rules.RESHAPES:
            source = arguments(node)[0]
            before = rules.after_reshape(rows, value.shape, example(source).shape)
            return None if before is None else self._full_piece(source, before)
        if node.target in (aten.mm.default, aten.addmm.default):
            # A second head, such as a teacher's or a low-rank update.
            is_ours = rows.class_dim == 1 and not rows.moves and self._reach.alone_reads(node)
            return self._product(node) if is_ours else None
        if node.target is aten.index_put.default and rules.picks_from_each_row(node):
            return self._put(node, rows) if rows.class_dim == 1 else None
        works_by_row = node.target in rules.ALONG_CLASSES and rules.rows_of(
            node, {arguments(node)[0]: rows}
        )
        return self._op(node, rows) if works_by_row or rules.is_map(node) else None

    def _full_piece(self, node: Node, rows: RowMap) -> Node:
        shape = example(node).shape
        return self._filled(self.piece(node, shape, rows), rows.width(shape))

    def _op(self, node: Node, rows: RowMap) -> Node:
        target, inside = node.target, self._reach.inside
        source = arguments(node)[0]
        assert callable(target)
        if target in (*rules.RESHAPES, *rules.TURNS):
            return self._values[source]
        if target is operator.getitem:
            return self.call(target, self._values[source], node.args[1])
        if target in (aten.slice.Tensor, aten.slice_backward.default):
            return self._slice(node, rows)
        if target is aten.constant_pad_nd.default:
            return self.call(target, self._values[source], arguments(node)[1][:2], *node.args[2:])
        if target in rules.REDUCTIONS:
            dim = [1] if isinstance(argument(node, "dim"), list | tuple) else 1
            kind = {name: x for name, x in node.kwargs.items() if name == "dtype"}
            return self.call(target, self._values[source], dim, True, **kind)
        if target in rules.LIKELIHOOD_GRADIENTS:
            return self._likelihood_gradient(node, rows)
        if target is aten.index.Tensor:
            return self.call(aten.gather.default, self._values[source], 1, self._picks(node, rows))
        if target in (*rules.ALONG_CLASSES, aten.gather.default):
            return self._along_classes(node, rows)
        shape = example(node).shape
        if target is aten.expand.default:
            return self._filled(self.piece(source, shape, rows), rows.width(shape))
        kept = {name: x for name, x in node.kwargs.items() if name != "memory_format"}
        args, kwargs = map_arg((node.args, kept), lambda x: self.piece(x, shape, rows))
        result = self.call(target, *args, **kwargs)
        return result if node in inside else self._filled(result, rows.width(shape))

    def _slice(self, node: Node, rows: RowMap) -> Node:
        source = arguments(node)[0]
        value, shape = self._values[source], example(node).shape
        if same_sizes(example(source).shape, shape):
            return value
        is_slice = node.target is aten.slice.Tensor
        if rules.only_dim(node) != rows.class_dim:
            before = self._reach.inside[source]
            return value if is_slice else self.without_dropped_rows(value, source, before)
        bounds = [argument(node, name) for name in ("start", "end", "step")]
        if is_slice:
            return self.call(aten.slice.Tensor, value, 1, *bounds)
        sizes = [self._rows, rows.width(shape)]
        return self.call(aten.slice_backward.default, value, sizes, 1, *bounds)

    def _along_classes(self, node: Node, rows: RowMap) -> Node:
        def operand(x: Node) -> Node:
            is_tensor = isinstance(example(x), torch.Tensor)
            return self._full_piece(x, rows) if is_tensor else self.whole(x)

        args, kwargs = map_arg((list(node.args), node.kwargs), operand)
        args = list(args)
        args[2 if "backward" in str(node.target) else 1] = 1
        return self.call(node.target, *args, **kwargs)  # type: ignore[arg-type]

    def _likelihood_gradient(self, node: Node, rows: RowMap) -> Node:
        gradient, scores, labels, *others = arguments(node)
        is_by_row = argument(node, "reduction") == NO_REDUCTION
        return self.call(
            aten.nll_loss_backward.default,
            self.by_row(gradient, rows) if is_by_row else self.whole(gradient),
            self._values[scores],
            self.by_row(labels, rows),
            *map_arg(others, self.whole),
        )

    def _picks(self, node: Node, rows: RowMap) -> Node:
        """Give the column of classes that an `index` names. Negative ones count from the end."""
        matrix, (_, classes) = arguments(node)[:2]
        picks = self.call(aten.unsqueeze.default, self.by_row(classes, rows), 1)
        count = self.call(aten.sym_size.int, self._full_piece(matrix, rows.along(1)), 1)
        wrapped = self.call(aten.add.Tensor, picks, count)
        return self.call(aten.where.self, self.call(aten.lt.Scalar, picks, 0), wrapped, picks)

    def _put(self, node: Node, rows: RowMap) -> Node | None:
        matrix, (_, classes), values = arguments(node)[:3]
        if not same_sizes(example(values).shape, example(classes).shape):
            return None
        scatter = aten.scatter_add.default if argument(node, "accumulate") else aten.scatter.src
        column = self.call(aten.unsqueeze.default, self.by_row(values, rows), 1)
        return self.call(
            scatter, self._full_piece(matrix, rows), 1, self._picks(node, rows), column
        )


def _sums_classes(node: Node, shape: Sequence[Size], rows: RowMap) -> bool:
    """Tell the gradient of a number that was broadcast along each row of a tensor of this shape."""
    if node.target is not aten.sum.dim_IntList or not argument(node, "keepdim"):
        return False
    if (dim := rules.only_dim(node)) is None or example(node).dim() != len(shape):
        return False
    is_class_dim = is_one(shape[dim]) if rows.class_dim is None else dim == rows.class_dim
    sizes = [rows.along(dim).row_sizes(x) for x in (example(node).shape, shape)]
    return is_class_dim and same_sizes(*sizes)
