"""The ops whose Python numbers are operands, so that a new value compiles nothing.

Each has a formula on tensors alone. All of its operands are first converted to the type that
eager computes in, which is how a number keeps its weak type.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from .._compat.tensors.dispatch import OpOverload

aten = torch.ops.aten
# A value in the graph that is being written.
_Term = TypeVar("_Term")
# Adds a call of an op on such values to the graph.
Emit = Callable[..., _Term]

# The arguments that become operands when they are numbers.
NAMES = frozenset({"self", "other", "alpha", "value", "weight", "min", "max", "fill_value"})


def _times(emit: Emit[_Term], x: _Term, factor: _Term | None) -> _Term:
    return x if factor is None else emit(aten.mul.Tensor, x, factor)


def _sum(
    op: OpOverload, emit: Emit[_Term], a: _Term, b: _Term, alpha: _Term | None = None
) -> _Term:
    return emit(op, a, _times(emit, b, alpha))


def _rsub(emit: Emit[_Term], a: _Term, b: _Term, alpha: _Term | None = None) -> _Term:
    return _sum(aten.sub.Tensor, emit, b, a, alpha)


def _scaled(
    op: OpOverload, emit: Emit[_Term], x: _Term, a: _Term, b: _Term, value: _Term | None = None
) -> _Term:
    return emit(op, x, _times(emit, a, value), b)


def _plain(op: OpOverload) -> Callable[..., object]:
    return lambda emit, *args: emit(op, *args)


def _filled(emit: Emit[_Term], *args: _Term, **options: object) -> _Term:
    """Give the number itself, which is broadcast as it takes the result's layout."""
    return args[-1]


# These compute half types in float32.
_ARITHMETIC: dict[OpOverload, Callable[..., object]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), functools.partial(_sum, aten.add.Tensor)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), functools.partial(_sum, aten.sub.Tensor)),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), _rsub),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _plain(aten.mul.Tensor)),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _plain(aten.div.Tensor)),
    aten.addcmul.default: functools.partial(_scaled, aten.addcmul.default),
    aten.addcdiv.default: functools.partial(_scaled, aten.addcdiv.default),
    aten.lerp.Scalar: _plain(aten.lerp.Tensor),
}
_COMPARISONS = {
    packet.Scalar: _plain(packet.Tensor)
    for packet in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
}
# These convert no tensor.
SELECTIONS: dict[OpOverload, Callable[..., object]] = {
    **dict.fromkeys((aten.fill.Scalar, aten.full_like.default, aten.new_full.default), _filled),
    aten.masked_fill.Scalar: lambda emit, x, mask, value: emit(aten.where.self, mask, value, x),
}
FORMULAS = {
    **_ARITHMETIC,
    **_COMPARISONS,
    **SELECTIONS,
    **{p.default: _plain(p.Tensor) for p in (aten.clamp, aten.clamp_min, aten.clamp_max)},
}

_HALVES = (torch.float16, torch.bfloat16)
# The largest magnitude of each type that numbers are passed in.
LIMITS = {
    **{dtype: torch.finfo(dtype).max for dtype in (*_HALVES, torch.float32, torch.float64)},
    torch.int64: 2**63 - 1,
}


def compute_type(
    op: OpOverload, first: torch.dtype, result: torch.dtype, numbers: Sequence[float]
) -> torch.dtype | None:
    """Choose the type that the numbers are passed in. None if they have to stay constants."""
    dtype = first if op in _COMPARISONS else result
    if dtype not in LIMITS or (dtype is torch.int64 and float in map(type, numbers)):
        return None
    return torch.float32 if dtype in _HALVES and op in _ARITHMETIC else dtype
