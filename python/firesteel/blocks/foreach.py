"""Taking a graph of `foreach` ops apart by tensor, so that an optimizer's step repeats by layer."""

import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._compat.dynamo import nodes
from .._compat.tensors.examples import example_of
from .calls import DescribedCall, Effect, call_name
from .flat import FlatGraph, storages_of

# Lists shorter than this are compiled quickly as they are.
_MIN_LENGTH = 16


class _Element(NamedTuple):
    """One position of a `foreach` op's lists, or with None a whole node."""

    node: Node
    position: int | None


def by_tensor(gm: GraphModule, flat: FlatGraph) -> GraphModule | None:
    """Copy the graph with all that happens to each tensor of the lists together, where it can be.

    None if it has no long lists.
    """
    calls = {node: flat.calls[label] for node, label in zip(flat.order.rows, flat.labels)}
    lengths = {node: n for node, call in calls.items() if (n := _length_of(node, call))}
    if max(lengths.values(), default=0) < _MIN_LENGTH:
        return None
    written = set[int]().union(*(storages for _, _, storages in flat.writes()))
    order: list[_Element] = []
    columns = _Columns(written)
    for node in gm.graph.nodes:
        if node in lengths:
            for position in range(lengths[node]):
                columns.add(_Element(node, position))
        elif node.target is operator.getitem and node.args[0] in lengths:
            continue
        elif node in calls and _is_movable(node, calls[node]):
            columns.add(_Element(node, None))
        elif node.op in ("placeholder", "get_attr"):
            order.append(_Element(node, None))
        else:
            order += [*columns.in_order(), _Element(node, None)]
            columns = _Columns(written)
    return nodes.module_around(gm, _rewritten(order))


def _length_of(node: Node, call: DescribedCall) -> int | None:
    """Give the length of a `foreach` op's lists, if its results are only taken one by one."""
    if not call.name.startswith("_foreach_") or call.effect not in (Effect.NONE, Effect.WRITES):
        return None
    if not node.args or not isinstance(node.args[0], list | tuple):
        return None
    arguments = [*node.args, *node.kwargs.values()]
    lengths = {len(x) for x in arguments if isinstance(x, list | tuple)}
    # Some take their scalars in one tensor.
    has_vector = any(isinstance(x, Node) and getattr(example_of(x), "ndim", 0) for x in arguments)
    is_picked = all(x.target is operator.getitem and type(x.args[1]) is int for x in node.users)
    return lengths.pop() if len(lengths) == 1 and is_picked and not has_vector else None


def _is_movable(node: Node, call: DescribedCall) -> bool:
    """Whether it is arithmetic on tensors. An op that makes one from nothing may be random."""
    name = call_name(node.target).strip("_")
    is_plain = call.effect in (Effect.NONE, Effect.WRITES) and name in _ARITHMETIC
    return is_plain and bool(storages_of([example_of(node)]))


_ARITHMETIC = frozenset(
    [
        "abs",
        "add",
        "addcdiv",
        "addcmul",
        "clamp",
        "clone",
        "copy",
        "detach",
        "div",
        "lerp",
        "maximum",
        "mul",
        "neg",
        "pow",
        "reciprocal",
        "rsqrt",
        "rsub",
        "sqrt",
        "sub",
        "to",
        "truediv",
        "view_as_real",
    ]
)


class _Columns:
    """Sorts elements into columns. Two that touch memory which is computed or updated share one."""

    def __init__(self, written: set[int]) -> None:
        self._changing = set(written)
        self._parents: dict[Hashable, Hashable] = {}
        self._elements: list[_Element] = []

    def add(self, element: _Element) -> None:
        operands: list[Node] = []
        map_arg(_arguments_of(element), lambda x: operands.append(x) or x)  # type: ignore[func-returns-value]
        read = storages_of(map(example_of, operands))
        made = storages_of([_example_of(element)])
        self._changing |= made
        for storage in (read | made) & self._changing:
            self._parents[self._root(storage)] = self._root(element)
        self._elements.append(element)

    def _root(self, member: Hashable) -> Hashable:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def in_order(self) -> Iterator[_Element]:
        columns: dict[Hashable, list[_Element]] = {}
        for element in self._elements:
            columns.setdefault(self._root(element), []).append(element)
        return (element for column in columns.values() for element in column)


def _arguments_of(element: _Element) -> tuple[Any, Any]:
    node, position = element
    if position is None:
        return node.args, node.kwargs

    def pick(x: object) -> object:
        return [x[position]] if isinstance(x, list | tuple) else x

    return tuple(map(pick, node.args)), {name: pick(x) for name, x in node.kwargs.items()}


def _example_of(element: _Element) -> object:
    example = example_of(element.node)
    is_list = element.position is not None and isinstance(example, list | tuple)
    return (example[element.position],) if is_list else example


def _rewritten(order: Iterable[_Element]) -> Graph:
    graph, copies = Graph(), dict[Node, Node]()
    picks: dict[Node, dict[object, list[Node]]] = {}
    for element in order:
        node, position = element
        if position is None:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        if node not in picks:
            picks[node] = {}
            for user in node.users:
                picks[node].setdefault(user.args[1], []).append(user)
        args, kwargs = map_arg(_arguments_of(element), copies.__getitem__)
        single = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        single.meta = {**node.meta, "example_value": _example_of(element)}
        for user in picks[node].get(position, ()):
            copies[user] = graph.call_function(operator.getitem, (single, 0))
            copies[user].meta = dict(user.meta)
    return graph
