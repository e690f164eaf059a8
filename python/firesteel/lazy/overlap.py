"""Updates that read what they write. Eager refuses some, and runs the others in memory order."""

import functools
from collections.abc import Iterable

import torch

from .._compat.tensors.dispatch import pristine_state
from .errors import Unrecordable
from .layout import LazyLayout
from .memory import Alias


def require_apart(target: Alias, operands: Iterable[object], elementwise: bool) -> None:
    """Refuse to record an op whose operands overlap its target.

    An `elementwise` op may read each element in the place where it writes it.
    """
    for operand in operands:
        if type(operand) is Alias and operand.cell is target.cell:
            is_in_step = elementwise and operand.layout is target.layout
            if not is_in_step and _share_elements(operand.layout, target.layout):
                raise Unrecordable("an operand overlaps the tensor that it writes to")


@functools.lru_cache(maxsize=4096)
def _share_elements(first: LazyLayout, second: LazyLayout) -> bool:
    if first.end <= second.offset or second.end <= first.offset:
        return False
    start = min(first.offset, second.offset)
    with pristine_state():
        marks = torch.zeros(max(first.end, second.end) - start, dtype=torch.bool, device="cpu")
        marks.as_strided(first.shape, first.strides, first.offset - start).fill_(True)
        return bool(marks.as_strided(second.shape, second.strides, second.offset - start).any())
