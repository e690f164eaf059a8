"""Turns all that a head reaches into a loop over chunks of its rows."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from ..._compat.ops.operators import HigherOrderOperator
from ..._compat.tensors.examples import example_size
from ...ir.target import Targets
from ..editing import Inserter, argument, arguments, example
from ..metadata import same_sizes
from .body import BodyWriter
from .folding import fold_batches
from .likelihoods import MEAN, NO_REDUCTION, detach_total_weight, total_weight, wide_type
from .log_probabilities import recompute_log_probabilities
from .reach import METADATA_READERS, Ending, HeadReach, find_reach, heads_in, move_behind
from .rows import RowMap, Size, from_matrix, reshaped

aten = torch.ops.aten

FEWEST_LOGITS = 1 << 21
# A head with fewer classes is a classifier, whose logits are small beside the activations.
FEWEST_CLASSES = 512
_CHUNKS = 8
_LOGARITHMS = (aten._log_softmax.default, aten.logsumexp.default, aten.log.default)
# In a head's `meta`: whether it is to run in chunks.
IN_CHUNKS = "firesteel_in_chunks"


class InChunks(HigherOrderOperator):
    """`in_chunks(body, rows, cut, shared, sums)` calls `body` for each chunk of that many rows.

    `body` takes a chunk of each of `cut`, then one of each result that has rows, which it fills,
    then `shared`, then the last `sums` results, which start as zeros and which it adds to. Only
    the lowering gives it a meaning.
    """

    def __init__(self) -> None:
        super().__init__("firesteel_in_chunks")

    def __call__(self, *args: object) -> object:
        return super().__call__(*args)


in_chunks = InChunks()


def chunk_heads(gm: GraphModule, targets: Targets, is_inference: bool) -> None:
    """Make the loops. In training, `plan_heads` has marked the heads on the joint graph."""
    if is_inference:
        unmarked = [head for head in candidate_heads(gm.graph) if IN_CHUNKS not in head.meta]
        for reach in large_losses(unmarked, targets):
            reach.head.meta[IN_CHUNKS] = not any(map(reach.is_wide, reach.exposed()))
    for head in heads_in(gm.graph):
        if head.meta.get(IN_CHUNKS) and head.users and (found := find_reach(head)):
            _write_loop(gm, found, targets)


def candidate_heads(graph: Graph) -> list[Node]:
    """List the last matmuls ahead of a logarithm, once those in batches have been folded."""
    fold_batches(graph, FEWEST_LOGITS)
    waiting = [x for op in _LOGARITHMS for x in graph.find_nodes(op="call_function", target=op)]
    matmuls, seen = heads_in(graph) if waiting else [], set(waiting)
    ends = set(matmuls)
    while waiting:
        sources = [x for x in waiting.pop().all_input_nodes if x not in seen]
        seen.update(sources)
        waiting += [x for x in sources if x not in ends]
    return [node for node in matmuls if node in seen]


def large_losses(
    heads: list[Node], targets: Targets, gradients: frozenset[Node] = frozenset()
) -> Iterator[HeadReach]:
    """Find the reach of each head that feeds a loss, and that is large enough for chunks."""
    for head in heads:
        rows, classes = example(head).shape
        fewest_rows = targets(example(head).device).fewest_chunk_rows
        fewest_rows = max(fewest_rows + 1, FEWEST_LOGITS // max(example_size(classes), 1))
        is_large = example_size(rows) >= fewest_rows
        may_grow = isinstance(rows, torch.SymInt) and rows.node.has_hint()
        if example_size(classes) < FEWEST_CLASSES or not (is_large or may_grow):
            continue
        reach = find_reach(head, gradients)
        # The comparison is a guard, so that a call with many rows is compiled again.
        if reach and reach.is_loss() and (is_large or rows >= fewest_rows):
            yield reach


def rows_in_a_chunk(count: Size, fewest: int) -> tuple[int, bool]:
    """Choose how many rows a chunk has, and tell whether every chunk has just as many."""
    typical = example_size(count)
    rows = min(max(typical // _CHUNKS, fewest), 4 * fewest)
    if isinstance(count, int):
        chunks = -(-count // rows)
        for tried in (chunks, max(chunks - 1, 2), chunks + 1):
            if count % tried == 0:
                return count // tried, True
    return rows - rows % min(16, rows), False


@dataclass(frozen=True, slots=True)
class _LoopResult:
    node: Node  # What it stands for in the graph.
    inner: Node  # The body's placeholder.
    sizes: tuple[Size, ...]


def _write_loop(gm: GraphModule, reach: HeadReach, targets: Targets) -> None:
    head, graph = reach.head, gm.graph
    for node, ending in reach.endings.items():
        if ending is Ending.LIKELIHOOD:
            detach_total_weight(node)
    outer = Inserter(graph.output_node(), like=head)
    _free_metadata_readers(reach)
    fewest = targets(example(head).device).fewest_chunk_rows
    rows, is_even = rows_in_a_chunk(reach.row_count, fewest)
    writer = BodyWriter(reach, outer, rows if is_even else None, rows)
    writer.write_inside()
    by_row, sums = _write_results(writer, reach)

    inputs = [x.inner for group in (writer.cut, by_row, writer.shared, sums) for x in group]
    # Returned, so that the body's plan takes none of them for spare memory.
    body = writer.finish(inputs, [x.inner for x in sums])
    for inner in heads_in(body):
        inner.meta[IN_CHUNKS] = False
    recompute_log_probabilities(body, always=True)
    body.eliminate_dead_code()
    name = f"chunk_of_{head.name}"
    gm.add_submodule(name, GraphModule(torch.nn.Module(), body))
    with graph.inserting_before(graph.output_node()):
        handle = graph.get_attr(name)
    results = [*by_row, *sums]
    device = example(head).device
    examples = tuple(outer.empty(x.sizes, example(x.inner).dtype, device) for x in results)
    operands = [[x.outer for x in group] for group in (writer.cut, writer.shared)]
    loop = outer.call_giving(examples, in_chunks, handle, rows, *operands, len(sums))

    finished = {}
    for at, result in enumerate(results):
        insert = Inserter(graph.output_node(), like=result.node)
        part = insert.call_giving(examples[at], operator.getitem, loop, at)
        finished[result.node] = _finished(insert, part, result.node, reach)
    move_behind(finished.values(), head)
    for node, new in finished.items():
        for old in list(node.users) if reach.endings.get(node) is Ending.LIKELIHOOD else [node]:
            old.replace_all_uses_with(new)
            if old is not node:
                graph.erase_node(old)
    for node in sorted([*reach.inside, *reach.endings], reverse=True):
        graph.erase_node(node)


def _free_metadata_readers(reach: HeadReach) -> None:
    """Have whatever only asks for the sizes of a tensor inside ask one that is never computed."""
    for node in reach.inside:
        for user in [x for x in node.users if x.target in METADATA_READERS]:
            user.replace_input_with(node, Inserter(user, like=node).zeros_like_example(node))


def _write_results(
    writer: BodyWriter, reach: HeadReach
) -> tuple[list[_LoopResult], list[_LoopResult]]:
    """Have the body hand out its rows, and add to its sums."""
    by_row: list[_LoopResult] = []
    sums: list[_LoopResult] = []

    def hand_out(node: Node, value: Node, width: Size) -> None:
        inner = writer.chunk_placeholder(width, example(value).dtype, reach.head)
        writer.call(aten.copy_.default, inner, value)
        by_row.append(_LoopResult(node, inner, (reach.row_count, width)))

    def new_sum(node: Node, sizes: tuple[Size, ...]) -> Node:
        inner = writer.placeholder(sizes, wide_type(example(node).dtype), reach.head)
        sums.append(_LoopResult(node, inner, sizes))
        return inner

    for node in reach.exposed():
        writer.working_on(node)
        hand_out(node, writer.value(node), reach.inside[node].width(example(node).shape))
    for node, ending in reach.endings.items():
        writer.working_on(node)
        if ending is Ending.LIKELIHOOD:
            hand_out(node, writer.likelihood(node), 1)
            continue
        source = next(x for x in node.all_input_nodes if x in reach.inside)
        value, rows = writer.value(source), reach.inside[source]
        if ending is Ending.SUM_OVER_ROWS:
            value = writer.without_dropped_rows(value, source, rows) if rows.moves else value
            keeps_classes = not same_sizes([example(node).numel()], [1])
            total = new_sum(node, (rows.width(example(source).shape) if keeps_classes else 1,))
            value = writer.cast(value, example(total).dtype)
            part = writer.call(aten.sum.dim_IntList, value, [0] if keeps_classes else [0, 1])
            writer.call(aten.copy_.default, total, writer.call(aten.add.Tensor, total, part))
            continue
        left, right = arguments(node)
        if ending is Ending.PRODUCT_BY_ROW:
            other = writer.whole(right if source is left else left)
            other = other if source is left else writer.call(aten.t.default, other)
            width = example(node).size(1 if source is left else 0)
            hand_out(node, writer.call(aten.mm.default, value, other), width)
        else:
            other = right if source is left else Inserter(node).call(aten.t.default, left)
            pair = (value, writer.matrix(other))[:: 1 if source is left else -1]
            total = new_sum(node, tuple(example(node).shape))
            operands = total, writer.call(aten.t.default, pair[0]), pair[1]
            writer.call_giving(example(total), aten.addmm_.default, *operands)
    return by_row, sums


def _finished(insert: Inserter, part: Node, node: Node, reach: HeadReach) -> Node:
    """Make what stands for a node out of the loop's result."""
    ending, wanted = reach.endings.get(node), example(node)
    if ending is Ending.LIKELIHOOD:
        scores, labels = arguments(node)[:2]
        rows = RowMap(None, reach.inside[scores].moves)
        part, wanted = from_matrix(insert, part, example(labels).shape, rows), wanted[0]
        if (reduction := argument(node, "reduction")) != NO_REDUCTION:
            part = insert.call(aten.sum.default, part)
        if reduction == MEAN:
            part = insert.call(aten.div.Tensor, part, total_weight(insert, node))
    elif ending is None:
        part = from_matrix(insert, part, wanted.shape, reach.inside[node])
    elif ending is Ending.SUM_OVER_ROWS:
        part = reshaped(insert, part, wanted.shape)
        if node.target is aten.mean.default:
            count = insert.call(
                aten.sym_numel.default, insert.zeros_like_example(arguments(node)[0])
            )
            part = insert.call(aten.div.Tensor, part, count)
    elif ending is Ending.PRODUCT_BY_ROW and node.args[0] not in reach.inside:
        part = insert.call(aten.t.default, part)
    return insert.laid_out_as(insert.cast(part, wanted.dtype), wanted)
