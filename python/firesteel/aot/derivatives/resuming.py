"""Makes a graph start from the values that are at hand, and drops all that came before them."""

import operator
from collections.abc import Collection, Mapping

import torch
from torch.fx import Graph, Node

from ..._compat.aot.fresh_sizes import FreshSizes
from ..._compat.aot.partition import draws, replay_draw
from ..._compat.ops.operators import is_operator, operator_name
from ..._compat.tensors.examples import follows_from_input_sizes, storage_of
from ...graph.editing import Inserter, arguments, erase_unused, example
from ..saved import POOLING_GRADIENTS, Shrinking, reads_only_the_sign
from .listing import NotDifferentiable
from .names import Name, shrunk_name, state_name

aten = torch.ops.aten

_COSTLY = (
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    *(aten.convolution.default, aten.convolution_backward.default),
)
# For each op, the argument of which it reads the shape alone.
_READS_SHAPE = dict.fromkeys(POOLING_GRADIENTS, 1) | {
    getattr(aten, name).default: 0
    for kind in ("zeros", "ones", "empty", "full")
    for name in (f"{kind}_like", f"new_{kind}")
}


class Resumption:
    """Edits the graph, which then takes `sizes` and then the tensors that `needs` names."""

    def __init__(
        self,
        graph: Graph,
        names: Mapping[Node, Name],
        known: Collection[Name],
        shrunk: Mapping[Name, Shrinking],
        sizes: FreshSizes,
    ) -> None:
        self._graph, self._names, self._known, self._shrunk = graph, names, known, shrunk
        self._mode = sizes.mode
        self._sizes: dict[str, Node] = {}
        self._tensors: dict[Name, Node] = {}
        traced = [*graph.nodes][:-1]
        for symbol in sizes.symbols:
            self._size(symbol)
        for node in reversed(traced):
            if node.users:
                self._resume(node)
            erase_unused([node])
        for node in reversed([*self._sizes.values(), *self._tensors.values()]):
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        self.sizes: list[torch.SymInt] = [*map(example, self._sizes.values())]
        self.needs = tuple(self._tensors)

    def return_costly_values(self) -> tuple[Name, ...]:
        """Have it return those too, for the next derivative to start from."""
        output = self._graph.output_node()
        results = [*arguments(output)[0]]
        # The caller may write to a result.
        taken = {storage_of(example(x)) for x in results if x is not None}
        costly = {
            self._names[node]: node
            for node in self._graph.nodes
            if node in self._names
            and (node.args[0] if node.target is operator.getitem else node).target in _COSTLY
            and storage_of(node.meta.get("val")) not in (None, *taken)
        }
        output.args = ((*results, *costly.values()),)
        return tuple(costly)

    def _resume(self, node: Node) -> None:
        value, name = node.meta.get("val"), self._names.get(node)
        if follows_from_input_sizes(value):
            node.replace_all_uses_with(self._size(value))
        elif name is not None and name in self._known:
            node.replace_all_uses_with(self._tensor(name, value))
        elif name is not None and name in self._shrunk:
            self._restore(node, name)
        if not node.users:
            return
        if node.op == "placeholder":
            raise NotDifferentiable(
                "it needs an input that has been modified in place, or that forward did not keep"
            )
        if node.target in _READS_SHAPE:
            self._lend_shape(node, _READS_SHAPE[node.target])
        if is_operator(node.target) and draws(node):
            if name is None or state_name(name) not in self._known:
                op = operator_name(node.target)
                raise NotDifferentiable(f"forward did not keep the numbers that {op} drew")
            replay_draw(node, lambda state: self._tensor(state_name(name), state), self._mode)

    def _restore(self, node: Node, name: Name) -> None:
        shrinking = self._shrunk[name]
        users = [x for x in node.users if shrinking.is_exact or reads_only_the_sign(x, node)]
        if not users:
            return
        after = node.next
        small = shrinking.shrink(Inserter(after, like=node), node)
        given = self._tensor(shrunk_name(name), example(small))
        while after.prev is not node:
            self._graph.erase_node(after.prev)
        insert = Inserter(node)
        restored = insert.laid_out_as(shrinking.restore(insert, given), example(node))
        for user in users:
            user.replace_input_with(node, restored)

    def _lend_shape(self, node: Node, position: int) -> None:
        value = example(node.args[position])
        if all(type(size) is int or follows_from_input_sizes(size) for size in value.shape):
            sizes = [size if type(size) is int else self._size(size) for size in value.shape]
            options = {"dtype": value.dtype, "device": value.device}
            insert = Inserter(node, mode=self._mode)
            node.update_arg(position, insert.call(aten.zeros.default, sizes, **options))

    def _size(self, value: torch.SymInt) -> Node:
        if repr(value) not in self._sizes:
            self._sizes[repr(value)] = self._input(f"size_{len(self._sizes)}", value)
        return self._sizes[repr(value)]

    def _tensor(self, name: Name, value: object) -> Node:
        if name not in self._tensors:
            self._tensors[name] = self._input(f"known_{len(self._tensors)}", value)
        return self._tensors[name]

    def _input(self, label: str, value: object) -> Node:
        with self._graph.inserting_before(None):
            node = self._graph.placeholder(label)
        node.meta["val"] = value
        return node
