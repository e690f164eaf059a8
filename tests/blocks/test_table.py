"""The boundary with Rust."""

import pytest
import torch
from torch.fx import Graph, Node

from firesteel._core.graph import Table, read_nodes


def chain():
    return Table(1, [0, 0], [0, 1, 2], [0, 1], [2])


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Table(1, [0], [], [], []),
        lambda: Table(1, [0], [0, 2], [0], []),
        lambda: Table(1, [0], [1, 1], [0], []),
        lambda: Table(1, [0, 0], [0, 2, 1], [0], []),
        lambda: Table(1, [0], [0, 1], [1], []),
        lambda: Table(1, [0], [0, 1], [0], [2]),
        lambda: Table(2**63, [0], [0, 0], [], []),
        lambda: chain().piece(2, 1),
        lambda: chain().piece(0, 3),
        lambda: chain().find_repeats([], [0], [], []),
        lambda: chain().find_repeats([5], [0], [], []),
        lambda: chain().find_repeats([0], [], [], []),
        lambda: chain().find_repeats([0], [0], [3], []),
        lambda: chain().find_repeats([0], [0], [], [(0, 2)]),
        lambda: chain().find_repeats([0], [0], [], [(0, 2**64 - 1)]),
    ],
)
def test_a_malformed_table_raises(attempt):
    with pytest.raises(ValueError):
        attempt()


def calls_with(*constants):
    graph = Graph()
    x = graph.placeholder("x")
    rows = [graph.call_function(torch.add, (x, constant)) for constant in constants]
    return read_nodes(Node, {x: 0}, 1, rows)[0]


def test_calls_are_told_apart_by_their_constants():
    constants = [1, 1.0, True, "1", 0.0, -0.0, (1,), [1], ((1,), 1), ((1, 1),), slice(1), 2**70]
    constants += [slice(1, None), {"a": 1}, {"b": 1}, None, torch.float32, "\ud800"]
    assert calls_with(*constants) == list(range(len(constants)))
    assert calls_with(float("nan"), float("nan"), [int("999")], [int("999")]) == [0, 0, 1, 1]


def test_arguments_that_nest_too_deep_are_refused():
    nested = ()
    for _ in range(70):
        nested = (nested,)
    with pytest.raises(ValueError, match="nest more than 64"):
        calls_with(nested)


def test_a_node_read_before_it_is_defined_is_refused():
    graph = Graph()
    row = graph.call_function(torch.sin, (graph.placeholder("x"),))
    with pytest.raises(ValueError, match="x is read before"):
        read_nodes(Node, {}, 0, [row])
