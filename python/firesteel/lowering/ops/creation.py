"""Tensors made from numbers."""

from typing import Any

import torch

from ...ir.plan import View
from ..draft import Decline
from ..op import Family, Op

lowers = Family()


def _fresh(op: Op, options: dict[str, Any]) -> View:
    if options.get("pin_memory"):
        raise Decline
    return op.output()


@lowers(
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("prims::empty", "prims::empty_strided", "prims::empty_permuted"),
)
def empty(op: Op, *args: Any, **options: Any) -> View:
    if torch.are_deterministic_algorithms_enabled():
        raise Decline  # ATen fills it then.
    return _fresh(op, options)


@lowers("full", "full_like", "new_full", "scalar_tensor")
def full(op: Op, *args: Any, **options: Any) -> View:
    return op.copy(_fresh(op, options), args[-1])


@lowers("zeros", "zeros_like", "new_zeros", "zero")
def zeros(op: Op, *args: Any, **options: Any) -> View:
    return op.copy(_fresh(op, options), 0)


@lowers("ones", "ones_like", "new_ones")
def ones(op: Op, *args: Any, **options: Any) -> View:
    return op.copy(_fresh(op, options), 1)


@lowers("arange")
def arange(op: Op, *ends: Any, **options: Any) -> View:
    start = ends[0] if len(ends) > 1 else 0
    return iota(op, None, start=start, step=ends[2] if len(ends) > 2 else 1, **options)


@lowers("prims::iota")
def iota(op: Op, length: Any, *, start: Any, step: Any, **options: Any) -> View:
    result = _fresh(op, options)
    loop = op.loop()
    if isinstance(start, int) and isinstance(step, int):
        return loop.write(loop.value(start + step * loop.index[0]))
    dtype = torch.float64 if result.dtype.is_floating_point else torch.int64
    position = loop.value(loop.index[0], dtype)
    return loop.write(loop.read(start, dtype) + loop.read(step, dtype) * position)
