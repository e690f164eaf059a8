"""Comparisons of a loop's var with a number, as joins and padding make them.

Where one switches only between vectors it has one value for all lanes, and masks no lane.
"""

from typing import NamedTuple

from ..._core.index import Expr
from ...ir.kernel import Instr, Kernel


class Switch(NamedTuple):
    var: Expr
    at: int  # The comparison has one value below this, and the other from it on.
    holds_below: bool


def switches_of(kernel: Kernel) -> dict[int, Switch]:
    found = {}
    for position, (op, _, args, _) in enumerate(kernel.body):
        if op == "lt" or op == "le":
            a, b = (kernel.body[arg] for arg in args)
            for index, number, holds_below in ((a, b, True), (b, a, False)):
                if number.op == "const" and (shifted := _shifted_var(index, kernel)) is not None:
                    at = number.attr - shifted[1] + ((op == "le") == holds_below)
                    if abs(at) < 1 << 63:  # It is compared in 64 bits.
                        found[position] = Switch(shifted[0], at, holds_below)
    return found


def _shifted_var(instr: Instr, kernel: Kernel) -> tuple[Expr, int] | None:
    if instr.op == "index":
        for var in kernel.loops:
            if isinstance(shift := instr.attr - var, int):
                return var, shift
    return None
