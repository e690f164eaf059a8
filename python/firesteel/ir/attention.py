"""Attention, as the target of a call that a target will compile."""

from dataclasses import dataclass
from typing import Literal

from .._core.index import Expr
from .kernel import Kernel
from .plan import View

# A formula is a kernel with no loops. It loads its arguments from these, and stores to `RESULT`.
SCORE, GRADIENT, MASK, RESULT = "score", "gradient", "mask", "result"
POSITIONS = ("batch", "head", "row", "column")


@dataclass(frozen=True, slots=True)
class Attention:
    """Has a user's functions inside. It takes its tensors, then its sizes.

    | part | writes | reads |
    |---|---|---|
    | forward | out, lse, peak | query, key, value |
    | query | grad_query | those, and grad_out, lse, delta |
    | key | grad_key, grad_value | the same |

    Each also reads `some_counts` and `some_blocks`, which list the blocks of scores that are partly
    masked, and perhaps `full_counts` and `full_blocks`. `lse` and `peak` are in base 2.

    Without a `mask` formula it is dense, as attention written by hand is: there are no lists, and
    a row's weights are `exp(score - peak) * factor`, with `factor` in the place of `lse`.
    Its formulas may load `MASK`, the element of that tensor.
    """

    part: Literal["forward", "query", "key"]
    tensors: tuple[View, ...]  # Each buffer is named for its role.
    sizes: tuple[Expr, ...]
    scale: float
    block: tuple[int, int]  # The rows and the columns in a block of the lists.
    score: Kernel
    mask: Kernel | None
    score_gradient: Kernel | None


@dataclass(frozen=True, slots=True)
class PlainAttention:
    """Takes a query, a key and a value, `out` and `lse`, and a mask to add to the scores or None.

    `lse` is a natural logarithm. In a row with every key masked out, it and `out` are zero.
    """

    scale: float
    is_causal: bool  # Each row sees the keys up to its own position.
