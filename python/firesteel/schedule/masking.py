"""Running instructions at points where they must have no effect."""

import torch

from .._core.index import variables
from ..ir.body import Body, Emit
from ..ir.kernel import ACCESSES, EFFECTS, Index, Instr, index_of, mask_of, operands
from ..ir.ops import IDENTITIES
from ..ir.value import Value, lift


def under_mask(body: Body, mask: int, emit: Emit | None = None) -> Emit:
    """Makes an `emit` for `Body.splice` that has no effect where `mask` is false."""
    add = emit or body.add

    def masked(instr: Instr) -> int:
        args = instr.args
        if instr.op in ACCESSES:
            own = mask_of(instr)
            both = mask if own is None else body.add(Instr("bit_and", torch.bool, (mask, own)))
            args = (both,) if instr.op == "load" else (args[0], both)
        elif instr.op == "reduce":
            args = (selected(body, mask, args[0], IDENTITIES[instr.attr](instr.dtype)),)
        elif instr.op == "check":
            args = (selected(body, mask, args[0], True),)
        return add(instr._replace(args=args))

    return masked


def selected(body: Body, mask: int | None, value: int, otherwise: float = 0) -> int:
    """Returns the value where the mask is true.

    With the default, what a masked load of it gives.
    """
    if mask is None:
        return value
    dtype = body.instrs[value].dtype
    other = lift(body, otherwise, dtype).position
    return body.add(Instr("where", dtype, (mask, value, other)))


def masking_rows(
    body: Body, position: Index, extent: Index, covered: Index
) -> tuple[Emit, Value | None]:
    """Makes an `emit` that masks what chunks cover past a row's extent. Returns its mask too.

    What is the same all along the row stays unmasked.
    """
    if covered == extent:
        return body.add, None
    inside = lift(body, position, torch.int64) < extent
    masked = under_mask(body, inside.position)
    moving = variables(position)
    varying: set[int] = set()

    def emit(instr: Instr) -> int:
        index = index_of(instr)
        varies = (
            instr.op == "scan"
            or not varying.isdisjoint(operands(instr))
            or (index is not None and not moving.isdisjoint(variables(index)))
        )
        needs_mask = varies or instr.op in EFFECTS or instr.op == "reduce"
        at = masked(instr) if needs_mask else body.add(instr)
        if varies and instr.op != "reduce":
            varying.add(at)
        return at

    return emit, inside
