"""Building a kernel's instructions: from nothing, or from the instructions of other kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from .._core.index import Expr, substitute
from .kernel import ACCESSES, EFFECTS, Access, Index, Instr, bound_var, operands

# Given an instruction whose operands are already in the new body, returns where its value is.
Emit = Callable[[Instr], int]


class Body:
    """A growing list of instructions in which equal ones are added once."""

    __slots__ = ("_positions", "instrs")

    def __init__(self) -> None:
        self.instrs: list[Instr] = []
        self._positions: dict[Instr, int] = {}

    def add(self, instr: Instr) -> int:
        fresh = len(self.instrs)
        # Two equal scatters accumulate twice.
        position = fresh if instr.op == "scatter" else self._positions.setdefault(instr, fresh)
        if position == fresh:
            self.instrs.append(instr)
        return position

    def splice(
        self,
        source: Sequence[Instr],
        mapping: Mapping[Expr, Index] | None = None,
        emit: Emit | None = None,
        only: Iterable[int] | None = None,
    ) -> dict[int, int]:
        """Copies instructions in, with `mapping` applied to indices.

        Returns their new positions.
        """
        renamed = dict(mapping or {})
        emit = emit or self.add
        moved: dict[int, int] = {}
        for position in range(len(source)) if only is None else only:
            op, dtype, args, attr = source[position]
            if renamed:
                if op in ACCESSES:
                    attr = Access(attr.buffer, substitute(attr.index, renamed), attr.combine)
                elif op == "index" or op == "bind":
                    attr = substitute(attr, renamed)
            target = moved[position] = emit(Instr(op, dtype, tuple([moved[a] for a in args]), attr))
            if op == "bind":
                renamed[bound_var(position, source[position].attr)] = bound_var(target, attr)
        return moved


def needed(body: Sequence[Instr], roots: Iterable[int]) -> list[int]:
    """Returns the positions of the roots and of all that they need, in order."""
    live = set(roots)
    for position in range(max(live, default=-1), -1, -1):
        if position in live:
            live.update(operands(body[position]))
    return sorted(live)


def pruned(body: Sequence[Instr], roots: Iterable[int] | None = None) -> tuple[Instr, ...]:
    """Keeps only what the roots need; by default, what the effects need."""
    if roots is None:
        roots = [position for position, instr in enumerate(body) if instr.op in EFFECTS]
    live = needed(body, roots)
    if len(live) == len(body):
        return tuple(body)
    kept = Body()
    kept.splice(body, only=live)
    return tuple(kept.instrs)
