"""Weights that lie in the panels which the extension's kernel multiplies, and need no packing.

A panel has a row for each term of the sums, and in each row the weights of neighbouring columns.
"""

import math
from collections.abc import Sequence

from ..._compat.machine import instruction_set
from ..._core.index import dot
from ...ir.contraction import coordinates_of, formula_for, over_elements
from ...ir.kernel import Index
from ...ir.layout import row_major
from ...ir.plan import Contraction, Plan, View, product
from .extension import has_extension_kernel
from .matrices import Matrices, as_matrices, convolves

# As `Vector::COLUMNS` and `MOST_PACKED_TERMS` in rust/src/matmul.
_WIDTHS = {"avx2": 16, "avx512": 64}
_MOST_TERMS = 8192


def panel_width(weight: Sequence[int], groups: int) -> int | None:
    """Says how many filters of a convolution lie in a panel. None if they cannot lie so."""
    if groups != 1 or math.prod(weight[1:]) > _MOST_TERMS or not convolves(weight, groups):
        return None
    return _WIDTHS[instruction_set()]


def matmul_panel_width(columns: int) -> int | None:
    """Says the same of a matmul's columns."""
    width = _WIDTHS.get(instruction_set())
    return width if width and columns >= width and has_extension_kernel() else None


def in_panels(plan: Plan, step: Contraction) -> Matrices | None:
    """Reads through a contraction's one formula, if that only copies its weight from panels."""
    (formula,), width = step.formulas, _WIDTHS[instruction_set()]
    if [instr.op for instr in formula.body] != ["load", "store"]:
        return None
    if not (matrices := as_matrices(plan, step)) or matrices.result.sizes[0] != 1:
        return None
    # The dims of the weight that count columns, and terms from the outermost in.
    weight, (across, *down) = (
        (step.right, (0, 2, 3, 1)) if step.window else (matrices.right, (2, 1))
    )
    terms, columns = [weight.sizes[dim] for dim in down], weight.sizes[across]
    depth = product(terms)
    if not isinstance(depth, int) or (step.window and depth > _MOST_TERMS):
        return None
    copy = formula_for(step, weight) and over_elements(formula, weight, "store")
    if not copy or columns != matrices.result.sizes[2] or (step.window and step.window.groups > 1):
        return None
    at, source = coordinates_of(weight), copy.body[0].attr
    steps = [width * step for step in row_major(terms)]
    within = dot([at[dim] for dim in down], steps, at[across] % width)
    if source.index != at[across] // width * width * depth + within:
        return None
    if plan.buffers[source.buffer].view().numel != (columns + width - 1) // width * width * depth:
        return None  # The kernel reads whole vectors of the last panel.
    strides: tuple[Index, ...] = (0, width, depth)
    panels = View(source.buffer, weight.dtype, weight.device, matrices.right.sizes, strides, 0)
    return matrices._replace(right=panels)
