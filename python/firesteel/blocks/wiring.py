"""Writing down which value goes where, as a linked call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .._compat.distributed.sharded import is_dtensor
from .._compat.dynamo.fakes import channels_last_like
from .._compat.tensors import symbols
from ..runtime.expressions import Expression, Variable
from ..runtime.linked import Fixed, Given, Held, LinkedCall, Made, Operand, Sizes, SizeSource, Use
from .boundary import is_size
from .flat import FlatGraph
from .pieces import Piece


class Wiring:
    """Builds the call of the outermost graph, whose inputs give every symbol."""

    def __init__(self, flat: FlatGraph, argument_count: int, held: list[Held]) -> None:
        self._sources = flat.order.sources
        self._argument_count = argument_count
        self._held = held
        self._symbols: dict[str, SizeSource] = {}
        self._uses: list[Use] = []
        self._made = 0
        self._strides: dict[Made, Sizes | None] = {}

    def hold(self, held: Held) -> Given:
        self._held.append(held)
        return Given(self._argument_count + len(self._held) - 1)

    def use(self, block: int, inputs: Sequence[Operand], output_count: int) -> tuple[Made, ...]:
        outputs = tuple(map(Made, range(self._made, self._made + output_count)))
        self._made += output_count
        self._uses.append(Use(block, tuple(inputs), outputs))
        return outputs

    def expect(self, value: Made, example: torch.Tensor) -> None:
        """Have a value checked for the strides of its example."""
        strides = Sizes(tuple(map(self.size, example.stride())))
        self._strides[value] = None if is_dtensor(example) else strides

    def size(self, example: Any) -> Expression | Sizes:
        """Spell an integer, a symbolic one or a tuple of them."""
        if isinstance(example, tuple):
            return Sizes(tuple(map(self.size, example)), type(example))
        return example if type(example) is int else self.expression(symbols.expression_of(example))

    def expression(self, expression: symbols.Expr) -> Expression:
        if expression.is_number:
            return int(expression)
        for symbol in expression.free_symbols:
            self._symbols[symbol.name] = self._sources[symbol].where
        if expression.is_Symbol:
            return Variable(expression.name)
        from ..ir.expressions import from_sympy  # Few calls need this stage.

        return from_sympy(expression)

    def finish(self, results: Sequence[Operand], unallocated: frozenset[int]) -> LinkedCall:
        read = {x for use in self._uses for x in use.inputs if type(x) is Made}
        checked = {value: strides for value, strides in self._strides.items() if value in read}
        uses = tuple(
            use._replace(strides=tuple((x, checked[x]) for x in use.outputs if x in checked))
            for use in self._uses
        )
        count, held = self._argument_count, tuple(self._held)
        return LinkedCall(count, held, self._symbols, uses, tuple(results), unallocated)


class GraphValues:
    """Knows the operand for each value of one run of a graph."""

    def __init__(self, wiring: Wiring, flat: FlatGraph, inputs: Sequence[Operand]) -> None:
        self._wiring = wiring
        self._flat = flat
        self._known: dict[int, Operand] = dict(enumerate(inputs))
        self._of_rows: dict[Node, Operand] = {}

    def of(self, value: int) -> Operand:
        flat = self._flat
        if value in self._known:
            return self._known[value]
        if value in flat.attributes:
            return Fixed(flat.attributes[value])
        assert is_size(flat, value)
        return self._wiring.size(flat.examples[value])

    def of_node(self, node: Node) -> Operand:
        if node in self._of_rows:
            return self._of_rows[node]
        return self.of(self._flat.order.leaf_numbers[node])

    def read_by(self, piece: Piece) -> list[Operand]:
        sizes, values = piece.boundary.sizes, piece.boundary.values
        return [*map(self._wiring.expression, sizes), *map(self.of, values)]

    def define(self, piece: Piece, outputs: Sequence[Operand]) -> None:
        order = self._flat.order
        for row, operand in zip(piece.outputs, outputs, strict=True):
            self._known[len(order.leaves) + piece.start + row] = operand
            self._of_rows[order.rows[piece.start + row]] = operand
            if row in piece.feeds and isinstance(operand, Made):
                example = order.row_examples[piece.start + row]
                is_turned = row in piece.turnable
                self._wiring.expect(operand, channels_last_like(example) if is_turned else example)

    def results(self, outputs: Sequence[object]) -> list[Operand]:
        returned = iter(self._flat.results)
        return [self.of(next(returned)) if isinstance(x, Node) else Fixed(x) for x in outputs]
