"""Products of a matrix and a vector, which wait for the matrix to come from memory.

A core draws half as much again from several distant places as from one. So such a kernel works on
rows from each quarter of the matrix at once, which also share the loads of the vector.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from ..._core.index import evaluate, stride, var
from ...ir.body import Body
from ...ir.kernel import Instr, Kernel, const, points_of

_STREAMS = 4
_FEWEST_ELEMENTS = 1 << 16
_MOST_INSTRUCTIONS = 96
_MINUS_ZERO = const(-0.0, torch.float32)


def is_fusing_product(body: Sequence[Instr], instr: Instr) -> bool:
    """Whether it is `fma(a, b, -0.0)`: a product that a sum may take in before it is rounded."""
    return instr.op == "fma" and body[instr.args[2]] == _MINUS_ZERO


def is_product_of_bytes(body: Sequence[Instr], instr: Instr) -> bool:
    """Whether it is an int32 product of bytes. One instruction adds two neighbouring ones."""
    if (instr.op, instr.dtype) != ("mul", torch.int32):
        return False
    factors = [body[arg] for arg in instr.args]
    return all(x.op == "cast" and body[x.args[0]].dtype.itemsize == 1 for x in factors)


def with_distant_rows(kernel: Kernel, hints: Mapping[str, int], may_repeat: bool) -> Kernel:
    """Has each point take several rows. With `may_repeat`, a few rows may be taken twice."""
    if not (matrices := _matrices(kernel)) or len(kernel.body) > _MOST_INSTRUCTIONS:
        return kernel
    *outside, row = kernel.outer
    count, rows = _STREAMS // matrices, row.extent
    is_small = evaluate(points_of(kernel.loops), hints) < _FEWEST_ELEMENTS
    if count < 2 or is_small or not isinstance(rows, int) or rows < 2 * count:
        return kernel
    if rows % count and not may_repeat:
        return kernel
    length = -(-rows // count)
    body, within = Body(), var("within", length)
    for start in range(0, count * length, length):
        body.splice(kernel.body, {row: within + min(start, rows - length)})
    return dataclasses.replace(kernel, outer=(*outside, within), body=tuple(body.instrs))


def _matrices(kernel: Kernel) -> int:
    """Counts the matrices that it reads row by row. Zero unless it takes a dot product."""
    body = kernel.body
    if len(kernel.inner) != 1 or not kernel.outer or any(x.op in ("scan", "scatter") for x in body):
        return 0
    terms = [body[instr.args[0]] for instr in body if instr.op == "reduce"]
    if not any(is_fusing_product(body, term) or is_product_of_bytes(body, term) for term in terms):
        return 0
    (along,), row = kernel.inner, kernel.outer[-1]
    loads = [instr.attr.index for instr in body if instr.op == "load"]
    return sum(stride(x, along) == 1 and stride(x, row) == along.extent for x in loads)
