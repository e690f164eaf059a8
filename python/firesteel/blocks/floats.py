"""Python floats that Dynamo passes in tensors, so that their values may change from call to call.

AOTAutograd turns their uses into tensor ops. Where it cannot, it has Dynamo trace the frame again
with those floats as constants. Left to itself it would do that once for every layer, and would
also make constants of the floats of all other pieces.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .._compat.dynamo import floats as dynamo_floats
from .._compat.tensors import symbols
from .flat import FlatGraph
from .pieces import Piece


class Floats:
    def __init__(self, flat: FlatGraph, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._floats = {piece.start: _floats_in(flat, piece) for piece in pieces}
        self._names = {name for floats in self._floats.values() for name, _ in floats}
        self._failed: set[Hashable] = set()

    def is_worth_compiling(self, piece: Piece) -> bool:
        """Once a new trace is certain, it remains to find the other floats that need it."""
        return not self._failed or (
            bool(self._floats[piece.start]) and piece.block not in self._failed
        )

    @contextmanager
    def compiling(self, piece: Piece) -> Iterator[None]:
        if not self._names:
            yield
            return
        own = self._floats[piece.start]
        try:
            with dynamo_floats.floats_hidden(self._names - {name for name, _ in own}):
                yield
        except dynamo_floats.RetraceForFloats:
            self._failed.add(piece.block)
        for position, (name, example) in enumerate(own):
            if dynamo_floats.will_be_constant(name) or symbols.expression_of(example).is_number:
                self._failed.add(piece.block)
                for other in (other for other in self._pieces if other.block == piece.block):
                    dynamo_floats.make_constant(self._floats[other.start][position][0])

    def finish(self) -> None:
        if self._failed:
            raise dynamo_floats.RetraceForFloats


def _floats_in(flat: FlatGraph, piece: Piece) -> list[tuple[str, Any]]:
    examples = flat.order.row_examples[piece.start : piece.end]
    named = ((dynamo_floats.input_float_name(x), x) for x in examples if type(x) is torch.SymFloat)
    return [(name, example) for name, example in named if name is not None]
