"""Which derivative of a block is asked for, and its compiled form."""

from typing import NamedTuple

from ...runtime import Program
from .names import Name


class Step(NamedTuple):
    """One backward pass through the results of the step before, or else those of the block.

    Its variables are the block's differentiable inputs, and then the gradients that each earlier
    step was given. It has a result for each of those that is `wanted`.
    """

    given: tuple[int, ...]
    wanted: tuple[int, ...]
    # If there is one, the gradients and the results have one more dim in front, of this size.
    batch: int | None
    creates_graph: bool


class Derivative(NamedTuple):
    """Computes the last of some steps."""

    # It takes `sizes` and then `needs`. It gives the step's results and then `keeps`.
    program: Program
    needs: tuple[Name, ...]
    keeps: tuple[Name, ...]
    # Python expressions in the block's symbols: a tuple of sizes, and whether the program fits.
    sizes: str
    guards: str
