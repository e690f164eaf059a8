"""A graph as a table for Rust, with what Python knows of its labels and values."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._compat.dynamo import nodes
from .._compat.tensors.examples import (
    example_of,
    plain_storage,
    plain_tensors,
    storage_of,
    version_of,
)
from .._core.graph import Table, read_nodes
from .calls import DescribedCall, Effect, study
from .describe import Describer, constant_text
from .order import Order, literal_order


@dataclass(frozen=True, slots=True)
class Subgraph:
    text: str
    # The storages that it writes to, among those of the example values.
    written: frozenset[int]


@dataclass(frozen=True, slots=True)
class FlatGraph:
    order: Order
    table: Table
    # The example of each value.
    examples: list[Any]
    labels: list[int]
    # By label.
    calls: list[DescribedCall]
    texts: list[str]
    # The values that the graph returns, and its `output` node with blanks for them.
    results: list[int]
    output_text: str
    # By leaf.
    attributes: dict[int, Any]
    subgraphs: dict[int, Subgraph]

    def attribute_text(self, leaf: int) -> str:
        if leaf in self.subgraphs:
            return self.subgraphs[leaf].text
        value = self.attributes[leaf]
        return constant_text(value) if isinstance(value, torch.Tensor) else Describer()(value)

    def rows_text(self, start: int, end: int) -> str:
        return "\n".join(map(self.texts.__getitem__, self.labels[start:end]))

    def whole_text(self) -> str:
        """All of the graph but what its leaves are."""
        inputs, _, _, wiring = self.table.piece(0, len(self.labels))
        ending = f"{self.output_text} {self.results} {self.order.modes[-1:]}"
        return f"{self.rows_text(0, len(self.labels))}\n{inputs} {wiring.hex()} {ending}"

    def writes(self) -> Iterator[tuple[int, Effect, set[int]]]:
        """Each row that may write to tensors or read past them, and the storages of those."""
        writers = {label for label, call in enumerate(self.calls) if call.effect is not Effect.NONE}
        for row, label in enumerate(self.labels) if writers else ():
            if label not in writers:
                continue
            call, node = self.calls[label], self.order.rows[row]
            if call.effect is Effect.CALLS_SUBGRAPHS:
                leaves = map(self.order.leaf_numbers.get, node.all_input_nodes)
                called = [self.subgraphs[leaf] for leaf in leaves if leaf in self.subgraphs]
                inside = {storage for subgraph in called for storage in subgraph.written}
                yield row, Effect.WRITES, inside & storages_of(_examples(node.all_input_nodes))
            elif call.effect is Effect.UNKNOWN:
                tensors = tensors_in(_examples(node.all_input_nodes))
                yield row, Effect.WRITES_METADATA, storages_of(x for x in tensors if version_of(x))
            elif call.written:
                written = [(node.kwargs if type(p) is str else node.args)[p] for p in call.written]  # type: ignore[index]
                yield row, call.effect, storages_of(map_arg(written, example_of))


def flatten(gm: GraphModule, order: Order) -> FlatGraph:
    return _flatten(gm.graph, order, functools.partial(attribute_of, gm))


def flatten_as_it_is(graph: Graph, attribute: Callable[[str], Any]) -> FlatGraph:
    """With each call as a row. `attribute` gives what a `get_attr` node names."""
    return _flatten(graph, literal_order(graph), attribute)


def attribute_of(gm: GraphModule, name: str) -> Any:
    return operator.attrgetter(name)(gm)


def _flatten(graph: Graph, order: Order, attribute: Callable[[str], Any]) -> FlatGraph:
    rows = [*order.rows, graph.output_node()]
    leaf_count = len(order.leaves)
    numbers, first_rows, offsets, operands = read_nodes(Node, order.leaf_numbers, leaf_count, rows)
    calls = [study(rows[row]) for row in first_rows[:-1]]
    results = operands[offsets[-2] :]
    del numbers[-1], operands[offsets[-2] :], offsets[-1]
    labels, label_calls, texts = _label(numbers, calls, order)
    attributes = {
        leaf: attribute(str(node.target))
        for leaf, node in enumerate(order.leaves)
        if node.op == "get_attr"
    }
    return FlatGraph(
        order=order,
        table=Table(leaf_count, labels, offsets, operands, results),
        examples=order.leaf_examples + order.row_examples,
        labels=labels,
        calls=label_calls,
        texts=texts,
        results=results,
        output_text=Describer()(rows[-1].args),
        attributes=attributes,
        subgraphs={
            leaf: _subgraph(value)
            for leaf, value in attributes.items()
            if isinstance(value, GraphModule)
        },
    )


def _label(
    numbers: list[int], calls: list[DescribedCall], order: Order
) -> tuple[list[int], list[DescribedCall], list[str]]:
    """Rows share a label when their calls, modes and notes read the same."""
    by_text: dict[str, int] = {}
    label_calls: list[DescribedCall] = []

    def label_of(call: DescribedCall, text: str) -> int:
        if text not in by_text:
            by_text[text] = len(label_calls)
            label_calls.append(call)
        return by_text[text]

    labels: list[int] = []
    stretches: list[tuple[int, object]] = [*order.modes] or [(0, None)]
    ends = [start for start, _ in stretches[1:]] + [len(numbers)]
    for (start, modes), end in zip(stretches, ends):
        suffix = "" if modes == stretches[0][1] else f" under {modes}"
        stretch = numbers[start:end]
        known = {n: label_of(calls[n], calls[n].text + suffix) for n in dict.fromkeys(stretch)}
        labels.extend(map(known.__getitem__, stretch))
    texts = list(by_text)
    for row, note in order.notes.items():
        label = labels[row]
        labels[row] = label_of(label_calls[label], f"{texts[label]} with {Describer()(note)}")
    return labels, label_calls, list(by_text)


def _subgraph(gm: GraphModule) -> Subgraph:
    """What it does follows from its caller's operands, so its inputs need no description."""
    flat = flatten(gm, literal_order(gm.graph))
    leaves = [
        flat.attribute_text(leaf) if leaf in flat.attributes else "input"
        for leaf in range(len(flat.order.leaves))
    ]
    settings = Describer()([gm.meta.get(name) for name in nodes.SUBGRAPH_SETTINGS])
    return Subgraph(
        text=f"subgraph {settings} {{{' '.join(leaves)}\n{flat.whole_text()}}}",
        written=frozenset(storage for _, _, storages in flat.writes() for storage in storages),
    )


def _examples(operands: Iterable[Node]) -> list[Any]:
    return [example_of(operand) for operand in operands]


def tensors_in(examples: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    pending = list(examples)
    for example in pending:
        if isinstance(example, torch.Tensor):
            found.append(example)
        elif isinstance(example, (tuple, list)):
            pending.extend(example)
        elif isinstance(example, dict):
            pending.extend(example.values())
    return found


def storages_in(example: Any) -> Iterable[int]:
    if type(example) is nodes.PlainExample and nodes.has_storage(example):
        return (plain_storage(example),)
    return storages_of([example])


def storages_of(examples: Iterable[Any]) -> set[int]:
    """A tensor with no plain memory stands for its own storage."""
    return {
        storage_of(part) or id(part)
        for tensor in tensors_in(examples)
        for part in plain_tensors(tensor)
    }
