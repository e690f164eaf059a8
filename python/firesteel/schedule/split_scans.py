"""Cuts a long scan into chunks that run side by side.

A first kernel combines each chunk, a second scans those totals, and the last scans each chunk from
the total of the ones before it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from .._core.index import Expr, maximum, var
from ..ir.body import Body, needed
from ..ir.kernel import EFFECTS, Access, Instr, Kernel
from ..ir.ops import IDENTITIES
from ..ir.rows import dependencies
from ..ir.value import lift
from .masking import masking_rows, selected

# From a type and some loops, a new buffer with an element for each of their points.
NewBuffer = Callable[[torch.dtype, tuple[Expr, ...]], Access]


def can_split_scans(kernel: Kernel) -> bool:
    """Whether it has no store that happens once for a row, and so would once for each chunk."""
    return len(kernel.inner) == 1 and not any(
        instr.op in ("reduce", "scatter") or (instr.op == "store" and kernel.inner[0] not in loops)
        for instr, loops in zip(kernel.body, dependencies(kernel))
    )


def split_scans(kernel: Kernel, chunks: int, new_buffer: NewBuffer) -> list[Kernel]:
    chunk = var("chunk", chunks)
    kernels: list[Kernel] = []
    totals: dict[int, Access] = {}  # For each scan so far, its value at the end of each chunk.
    for at, scan in enumerate(kernel.body):
        if scan.op != "scan":
            continue
        alone, running = (new_buffer(scan.dtype, (*kernel.outer, chunk)) for _ in range(2))
        reducing = replace(kernel, body=(*kernel.body[:at], scan._replace(op="reduce")))
        kernels.append(_over_chunks(reducing, chunk, totals, alone))
        load = Instr("load", scan.dtype, (), alone)
        body = (load, scan._replace(args=(0,)), Instr("store", scan.dtype, (1,), running))
        kernels.append(replace(kernel, inner=(chunk,), body=body))
        totals[at] = running
    return [*kernels, _over_chunks(kernel, chunk, totals, None)]


def _over_chunks(
    kernel: Kernel, chunk: Expr, totals: Mapping[int, Access], result: Access | None
) -> Kernel:
    """Builds a kernel that stores its last value to `result`, or else has the effects."""
    (row,), source, body = kernel.inner, kernel.body, Body()
    # At least two, so that there is a loop to scan along.
    length = maximum((row.extent + chunk.extent - 1) // chunk.extent, 2)
    within = var("within", length)
    position = chunk * length + within
    add = masking_rows(body, position, row.extent, length * chunk.extent)[0]
    effects = [at for at, instr in enumerate(source) if instr.op in EFFECTS]
    live = needed(source, [len(source) - 1] if result else effects)
    scans = iter([at for at in live if source[at].op == "scan"])

    def emit(instr: Instr) -> int:
        if instr.op != "scan":
            return add(instr)
        access = totals[next(scans)]
        is_later = (lift(body, chunk, torch.int64) > 0).position
        load = Instr("load", instr.dtype, (is_later,), access._replace(index=access.index - 1))
        before = selected(body, is_later, body.add(load), IDENTITIES[instr.attr](instr.dtype))
        return add(Instr(instr.attr, instr.dtype, (before, add(instr))))

    moved = body.splice(source, {row: position}, emit, live)
    if result:
        body.add(Instr("store", source[-1].dtype, (moved[len(source) - 1],), result))
    return replace(kernel, outer=(chunk, *kernel.outer), inner=(within,), body=tuple(body.instrs))
