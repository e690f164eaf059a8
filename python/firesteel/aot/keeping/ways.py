"""The ways to split one block into forward and backward, as data that is stored with it."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._compat.tensors.portable import Portable
from ...context.options import Options


@dataclass(frozen=True, slots=True)
class BlockOptions(Options):
    """The options of one block under a budget. They hold no budget, so all budgets share code."""

    # What a kept byte costs, in the unit of `Way.cost`. None splits the block as without a budget.
    price: float | None = None


class Kept(NamedTuple):
    """The bytes that a block holds from its forward to its backward."""

    own: Portable
    # By position. The blocks on both sides of a cut may keep the same tensor.
    inputs: tuple[tuple[int, Portable], ...]
    outputs: tuple[int, ...]


class Way(NamedTuple):
    price: float | None
    cost: float  # Of what backward computes again, as the bytes that could be read in that time.
    kept: Kept


class Ways(NamedTuple):
    kept: Kept  # As it was compiled.
    output_bytes: dict[int, Portable]  # Of the memory that each lies in.
    # The usual way and then the others, with estimates. Empty once the block has a price.
    choices: tuple[Way, ...]
