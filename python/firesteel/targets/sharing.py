"""Puts kernels in a form in which those that can share their code are equal."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from .._core.index import Expr, bounds, substitute, symbol, var
from ..ir.body import Body
from ..ir.kernel import ACCESSES, Index, Instr, Kernel, signature

# A length known to be a multiple of this leaves no tail on any target.
_WIDEST_STEP = 1024


class Shared(NamedTuple):
    kernel: Kernel
    given: dict[str, Any]  # What to pass for each name in its signature.


def shared(kernels: Iterable[Kernel]) -> list[Shared]:
    """Gives each kernel a shared form. Flat ones that differ only in length take that."""
    found = [_canonical(kernel) for kernel in kernels]
    families: dict[Kernel, list[int]] = defaultdict(list)
    for position, (kernel, _) in enumerate(found):
        if len(kernel.outer) == 1 and not kernel.inner and isinstance(kernel.points, int):
            families[_with_length(kernel, symbol("length", 2))].append(position)
    for members in families.values():
        lengths: list[Any] = [found[position].kernel.points for position in members]
        if len(set(lengths)) > 1:
            step = math.gcd(_WIDEST_STEP, *lengths)
            count = symbol("steps", min(lengths) // step, max(lengths) // step)
            general = _with_length(found[members[0]].kernel, step * count)
            for position, length in zip(members, lengths):
                found[position] = Shared(general, found[position].given | {"steps": length // step})
    return found


def without_length(kernel: Kernel) -> Shared:
    """Puts a kernel of at most one loop in a form that is equal whatever that loop's length."""
    form, given = _canonical(kernel)
    return Shared(_with_length(form, symbol("length", 2)) if form.outer else form, given)


def _with_length(kernel: Kernel, length: Index) -> Kernel:
    (old,) = kernel.outer
    new, body = var(old.name, length), Body()
    body.splice(kernel.body, {old: new})
    return replace(kernel, outer=(new,), body=tuple(body.instrs))


def _canonical(kernel: Kernel) -> Shared:
    buffers, sizes, scalars = signature(kernel)
    names = {name: f"p{at}" for at, name in enumerate(buffers)}
    names |= {name: f"x{at}" for at, name in enumerate(scalars)}
    given: dict[str, Any] = {new: old for old, new in names.items()}
    given |= {f"n{at}": size for at, size in enumerate(sizes)}
    mapping: dict[Expr, Index] = {s: symbol(f"n{at}", *bounds(s)) for at, s in enumerate(sizes)}
    outer, inner = (
        tuple([var(f"{prefix}{at}", substitute(v.extent, mapping)) for at, v in enumerate(loops)])
        for prefix, loops in (("i", kernel.outer), ("j", kernel.inner))
    )
    mapping.update(zip(kernel.loops, outer + inner))
    body = Body()

    def renamed(instr: Instr) -> int:
        if instr.op in ACCESSES:
            instr = instr._replace(attr=instr.attr._replace(buffer=names[instr.attr.buffer]))
        elif instr.op == "scalar":
            instr = instr._replace(attr=names[instr.attr])
        return body.add(instr)

    body.splice(kernel.body, mapping, renamed)
    return Shared(Kernel(outer, inner, tuple(body.instrs), kernel.device), given)
