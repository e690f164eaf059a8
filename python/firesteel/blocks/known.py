"""What guards say of the numbers that a piece reads out of its inputs.

A Python float that changes comes in a tensor, and a 0-d tensor may be used as a number. Once a
guard has fixed such a number, as `eps=s / 4` does, tracing writes its value into the code.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from .._compat.dynamo import shape_guards
from .._compat.tensors import symbols
from .._compat.tensors.examples import example_of
from .describe import local
from .flat import FlatGraph
from .pieces import Piece


class KnownNumbers:
    def __init__(self, flat: FlatGraph) -> None:
        self._flat = flat
        self._conditions: dict[Any, list[Any]] = defaultdict(list)
        self._seen = 0

    def text(self, piece: Piece) -> str:
        """The guards so far, with each symbol named by its place in the piece."""
        for condition, about in shape_guards.guards_on_contents(since=self._seen):
            for symbol in about:
                self._conditions[symbol].append(condition)
        self._seen = shape_guards.guard_count()
        if not self._conditions:
            return ""
        own = dict.fromkeys(
            symbol
            for scalar in self._scalars(piece)
            for symbol in sorted(symbols.original_expression(scalar).free_symbols, key=str)
        )
        names = {symbol: f"n{at}" for at, symbol in enumerate(own)}
        names |= {size: f"size{at}" for at, size in enumerate(piece.boundary.sizes)}
        conditions = {x for symbol in own for x in self._conditions.get(symbol, ())}
        return "".join(sorted(f"\ngiven {_spelled(x, names)}" for x in conditions))

    def _scalars(self, piece: Piece) -> Iterator[Any]:
        flat = self._flat
        found = [symbols.contents_of(flat.examples[value]) for value in piece.inputs]
        found += flat.order.row_examples[piece.start : piece.end]
        for module in (flat.attributes[x] for x in piece.inputs if x in flat.subgraphs):
            graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
            found += [example_of(node) for graph in graphs for node in graph.nodes]
        return (x for x in found if type(x) in (torch.SymFloat, torch.SymInt))


def _spelled(expression: Any, names: dict[Any, str]) -> str:
    if expression.is_Symbol:
        return names.get(expression) or local(expression)
    if not expression.args:
        return repr(float(expression)) if expression.is_Float else str(expression)
    parts = ", ".join(_spelled(part, names) for part in expression.args)
    return f"{type(expression).__name__}({parts})"
