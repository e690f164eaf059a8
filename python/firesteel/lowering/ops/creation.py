"""Tensors made from numbers."""

import torch

from ..._core.index import maximum
from ...ir.dtypes import compute_type
from ...ir.kernel import Index
from ...ir.math import apply, where
from ...ir.plan import Argument, View
from ...ir.value import Value
from ..draft import Decline, Scalar, TensorOrScalar
from ..loop import Loop
from ..numbers import require_fill, require_fit
from ..op import Family, Op

lowers = Family()


def _fresh(op: Op, options: dict[str, Argument]) -> View:
    if options.get("pin_memory"):
        raise Decline
    return op.output()


@lowers(
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("prims::empty", "prims::empty_strided", "prims::empty_permuted"),
)
def empty(op: Op, *args: Argument, **options: Argument) -> View:
    if torch.are_deterministic_algorithms_enabled():
        raise Decline  # ATen fills it then.
    return _fresh(op, options)


@lowers("full", "full_like", "new_full", "scalar_tensor")
def full(op: Op, *args: TensorOrScalar, **options: Argument) -> View:
    result = _fresh(op, options)
    require_fill(op, args[-1], result)
    return op.copy(result, args[-1])


@lowers("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
def zeros(op: Op, *args: Argument, **options: Argument) -> View:
    return op.copy(_fresh(op, options), 0)


@lowers("ones", "ones_like", "new_ones")
def ones(op: Op, *args: Argument, **options: Argument) -> View:
    return op.copy(_fresh(op, options), 1)


@lowers("arange")
def arange(op: Op, *ends: Scalar, **options: Argument) -> View:
    start = ends[0] if len(ends) > 1 else 0
    return iota(op, None, start=start, step=ends[2] if len(ends) > 2 else 1, **options)


@lowers("prims::iota")
def iota(op: Op, length: Index | None, *, start: Scalar, step: Scalar, **options: Argument) -> View:
    result = _fresh(op, options)
    loop = op.loop()
    if isinstance(start, int) and isinstance(step, int):
        return loop.write(loop.value(start + step * loop.index[0]))
    dtype = torch.float64 if result.dtype.is_floating_point else torch.int64
    position = loop.value(loop.index[0], dtype)
    return loop.write(loop.read(start, dtype) + loop.read(step, dtype) * position)


@lowers("eye")
def eye(op: Op, *sizes: Argument, **options: Argument) -> View:
    _fresh(op, options)
    loop = op.loop()
    return loop.write(loop.value(loop.index[0]) == loop.index[1])


def _evenly_spaced(
    op: Op, start: TensorOrScalar, end: TensorOrScalar, steps: Index, wide: torch.dtype
) -> tuple[Loop, Value]:
    """Computes evenly spaced values, each half from its own end, so that both ends are exact."""
    dtype = op.output().dtype
    if dtype is torch.bool:
        raise Decline
    require_fit(op, start, dtype)
    require_fit(op, end, dtype)
    loop = op.loop()
    first, last = (loop.read(given, dtype).rounded(dtype).to(wide) for given in (start, end))
    if steps == 1:
        return loop, first
    at, step = loop.index[0], (last - first) / (steps - 1)
    from_start = where(loop.value(at) == 0, first, first + step * at)
    in_first_half = loop.value(at) < maximum(steps // 2, 1)
    return loop, where(in_first_half, from_start, last - step * (steps - 1 - at))


@lowers("linspace")
def linspace(
    op: Op, start: TensorOrScalar, end: TensorOrScalar, steps: Index, **options: Argument
) -> View:
    dtype = _fresh(op, options).dtype
    wide = compute_type(dtype) if dtype.is_floating_point else torch.float64
    loop, value = _evenly_spaced(op, start, end, steps, wide)
    return loop.write(value)


@lowers("logspace")
def logspace(
    op: Op,
    start: TensorOrScalar,
    end: TensorOrScalar,
    steps: Index,
    base: float = 10,
    **options: Argument,
) -> View:
    if not _fresh(op, options).dtype.is_floating_point:
        raise Decline  # The last bit of a power would decide an integer.
    loop, exponent = _evenly_spaced(op, start, end, steps, torch.float64)
    return loop.write(apply("pow", base, exponent))
