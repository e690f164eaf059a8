"""Index expressions in Triton: their text, and when 32 bits hold them."""

from collections.abc import Callable, Iterable

from ..._core.index import (
    Expr,
    bounds,
    maximum,
    proves_le,
    substitute,
    symbols,
    variables,
)
from ...ir.kernel import Index, Kernel
from ...ir.plan import product

# Short of 2**31 by more than a block, since the lanes past an axis's end count on.
NARROW_LIMIT = 2**31 - 2**20


def spell_index(index: Index, named: Callable[[Expr], str]) -> str:
    """Spells an index.

    `named` gives the variable that holds a var, a symbol, or a division, `min` or `max`.
    """
    if isinstance(index, int):
        return str(index)
    if index.kind == "add":
        return " + ".join([spell_index(arg, named) for arg in index.args]).replace("+ -", "- ")
    if index.kind == "mul":
        return " * ".join([_operand(arg, named) for arg in index.args])
    return named(index)


def spell_atom(atom: Expr, named: Callable[[Expr], str], integer: str) -> str:
    """Spells a division, a `min` or a `max`. `integer` is the type of indices."""
    a, b = [_operand(arg, named) for arg in atom.args]
    if atom.kind in ("min", "max"):
        return f"tl.{atom.kind}imum({a}, {b})"
    if all(map(_never_negative, atom.args)):
        return f"{a} // {b}" if atom.kind == "floordiv" else f"{a} % {b}"
    # Triton's division truncates.
    a, b = [
        f"tl.full((), {arg}, {integer})" if isinstance(arg, int) else text
        for arg, text in zip(atom.args, (a, b))
    ]
    return f"_floordiv({a}, {b})" if atom.kind == "floordiv" else f"{a} - _floordiv({a}, {b}) * {b}"


def _operand(index: Index, named: Callable[[Expr], str]) -> str:
    text = spell_index(index, named)
    return f"({text})" if isinstance(index, Expr) and index.kind in ("add", "mul") else text


def _never_negative(index: Index) -> bool:
    if proves_le(0, index):
        return True
    # The prover gives up on a divisor that may be zero; but then no point runs.
    if isinstance(index, int) or index.kind == "symbol":
        return False
    return all(map(_never_negative, index.args))


def narrow_conditions(kernel: Kernel, given: Iterable[Expr]) -> tuple[Index, ...] | None:
    """Lists what must be within the limit for 32 bits to hold every index. None if unknown."""
    found: set[Index] = set()
    try:
        for index in [*given, *kernel.loops, *kernel.indices()]:
            _magnitude(index, found)
        # The extent of a bind may have a symbol that is not an argument.
        hidden = {size for bound in found for size in symbols(bound)}.difference(given)
        highest = {size: high for size in hidden if (high := bounds(size)[1]) is not None}
        found = {substitute(bound, highest) for bound in found}
    except OverflowError:
        return None
    doubtful = sorted([size for size in found if not proves_le(size, NARROW_LIMIT)], key=str)
    if len(highest) < len(hidden) or any(isinstance(size, int) for size in doubtful):
        return None
    for size in list(doubtful):
        if any(other != size and proves_le(size, other) for other in doubtful):
            doubtful.remove(size)
    return tuple(doubtful)


def _magnitude(index: Index, found: set[Index]) -> Index:
    """Returns a bound on the absolute value, in symbols alone.

    `found` gains it and those of its parts.
    """
    bound: Index
    if isinstance(index, int):
        bound = abs(index)
    elif index.kind == "symbol":
        bound = index if proves_le(0, index) else maximum(index, -index)
    elif index.kind == "var":
        bound = _magnitude(index.extent, found)
    else:
        parts = [_magnitude(arg, found) for arg in index.args]
        if index.kind == "add":
            bound = sum(parts)
        elif index.kind == "mul":
            bound = product(parts)
        elif index.kind == "mod":
            bound = parts[1]
        elif index.kind != "floordiv":
            bound = maximum(*parts)
        elif variables(divisor := index.args[1]) or not _never_negative(divisor):
            bound = parts[0]
        else:
            bound = parts[0] // maximum(divisor, 1) + (not _never_negative(index.args[0]))
    found.add(bound)
    return bound
