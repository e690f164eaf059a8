"""Pads large matmuls with zeros, so that a GPU's library can load their rows 16 bytes at a time."""

import torch
from torch.fx import Graph, Node

from .._compat.gpu.cuda import matmul_may_use_tf32
from .._compat.tensors.examples import example_size, storage_of
from ..ir.target import Targets
from .editing import Inserter, arguments, erase_unused, example

aten = torch.ops.aten

_ALIGNMENT = 16
# With a shorter side, copying the largest operand takes longer than the quicker kernel saves.
SHORTEST_SIDE = 256


def pad_matmuls(graph: Graph, targets: Targets) -> None:
    padded: dict[tuple[Node, int, int], Node] = {}
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and _suits(node, targets):
            _pad(node, padded)


def _suits(node: Node, targets: Targets) -> bool:
    tensors = [example(x) for x in (node, *node.all_input_nodes)]
    dtype, (*_, left, right) = tensors[0].dtype, map(example, arguments(node))
    return (
        targets(tensors[0].device).pads_matmuls
        and all(storage_of(x) is not None and x.dtype is dtype for x in tensors)
        # Other types do not use the tensor cores, which are what alignment is needed for.
        and (dtype in (torch.bfloat16, torch.float16) or _is_tf32(dtype))
        and min(map(example_size, (*left.shape, right.size(1)))) >= SHORTEST_SIDE
    )


def _is_tf32(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and matmul_may_use_tf32()


def _pad(node: Node, padded: dict[tuple[Node, int, int], Node]) -> None:
    *biases, left, right = arguments(node)
    (rows, depth), columns = example(left).shape, example(right).size(1)

    def missing(size: int | torch.SymInt, is_contiguous: bool) -> int:
        step = _ALIGNMENT // example(node).element_size()
        return -size % step if is_contiguous and type(size) is int else 0

    more_rows = missing(rows, _is_transposed(left))
    more_depth = missing(depth, not _is_transposed(left) or _is_transposed(right))
    more_columns = missing(columns, True)
    is_plain_bias = all(example(bias).dim() == 1 and example(bias).size(0) != 1 for bias in biases)
    if not (more_rows or more_depth or more_columns) or not is_plain_bias:
        return
    insert = Inserter(node)
    operands = [
        *[insert.call(aten.constant_pad_nd.default, bias, [0, more_columns]) for bias in biases],
        _grown(insert, left, more_rows, more_depth, padded),
        _grown(insert, right, more_depth, more_columns, padded),
    ]
    result = insert.call(node.target, *operands, **node.kwargs)  # type: ignore[arg-type]
    # The copy has the strides that readers expect. Kernels read through it.
    node.replace_all_uses_with(
        insert.contiguous_copy(_shrunk(insert, result, more_rows, more_columns))
    )
    erase_unused([node])


def _is_transposed(node: Node) -> bool:
    row_step, column_step = map(example_size, example(node).stride())
    return row_step < column_step


def _grown(
    insert: Inserter, node: Node, rows: int, columns: int, padded: dict[tuple[Node, int, int], Node]
) -> Node:
    """Returns the matrix with more rows and columns, lying in memory in the same order."""
    if not rows and not columns:
        return node
    if _is_transposed(node):
        is_turned = node.target is aten.t.default
        source = arguments(node)[0] if is_turned else insert.call(aten.t.default, node)
        return insert.call(aten.t.default, _grown(insert, source, columns, rows, padded))
    # The gradient of a weight's matmul turns the weight twice.
    while node.target is aten.t.default and arguments(node)[0].target is aten.t.default:
        node = arguments(arguments(node)[0])[0]
    if (node, rows, columns) not in padded:
        grown = insert.call(aten.constant_pad_nd.default, node, [0, columns, 0, rows])
        padded[node, rows, columns] = grown
        # With the gradient of a bias read from there, the matrix need not be stored twice.
        for total in [x for x in node.users if x.target is aten.sum.dim_IntList and x > grown]:
            total.replace_input_with(node, _shrunk(Inserter(total), grown, rows, columns))
    return padded[node, rows, columns]


def _shrunk(insert: Inserter, node: Node, rows: int, columns: int) -> Node:
    for dim, extra in enumerate((rows, columns)):
        if extra:
            node = insert.call(aten.slice.Tensor, node, dim, 0, example(node).size(dim) - extra)
    return node
