"""Python floats that Dynamo passes in tensors, so that their values may change from call to call.

AOTAutograd turns their uses into tensor ops. Where it cannot, it has Dynamo trace the frame again
with those floats as constants. Left to itself it would do that once for every layer, and would
also make constants of the floats of all other pieces.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from .._compat.dynamo import floats as dynamo_floats
from .._compat.tensors import symbols
from .partition import Block


class Floats:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._floats = {block: _floats_in(block) for block in blocks}
        self._names = {name for floats in self._floats.values() for name, _ in floats}
        # The texts of the blocks that have a float which has to be a constant.
        self._failed: set[str] = set()

    def is_worth_compiling(self, block: Block) -> bool:
        """Once a new trace is certain, it remains to find the other floats that need it."""
        return not self._failed or (bool(self._floats[block]) and block.text not in self._failed)

    @contextmanager
    def compiling(self, block: Block) -> Iterator[None]:
        if not self._names:
            yield
            return
        own = self._floats[block]
        try:
            with dynamo_floats.floats_hidden(self._names - {name for name, _ in own}):
                yield
        except dynamo_floats.RetraceForFloats:
            self._failed.add(block.text)
        for position, (name, example) in enumerate(own):
            if dynamo_floats.will_be_constant(name) or symbols.expression_of(example).is_number:
                self._failed.add(block.text)
                for other in (other for other in self._floats if other.text == block.text):
                    dynamo_floats.make_constant(self._floats[other][position][0])

    def finish(self) -> None:
        if self._failed:
            raise dynamo_floats.RetraceForFloats


def _floats_in(block: Block) -> list[tuple[str, torch.SymFloat]]:
    """AOTAutograd sees to those of a whole graph, and a layer's graph has none."""
    rows = slice(block.piece.start, block.piece.end)
    examples = () if block.is_whole else block.flat.order.row_examples[rows]
    named = ((dynamo_floats.input_float_name(x), x) for x in examples if type(x) is torch.SymFloat)
    return [(name, example) for name, example in named if name is not None]
