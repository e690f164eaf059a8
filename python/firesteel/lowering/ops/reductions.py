"""Sums, extremes and moments over some dims."""

from collections.abc import Sequence

import torch

from ..._core.index import minimum, proves_le
from ...ir.math import exp, isinf, isnan, log, maximum, sqrt, where
from ...ir.plan import Argument, View, product
from ...ir.value import Value
from ..draft import Decline, Scalar, TensorOrScalar
from ..loop import Loop
from ..op import Family, Lowering, Op
from ..pointwise import compared_as
from ..shapes import position_type, ravel

lowers = Family()

Dims = int | Sequence[int] | None


def rows_of(op: Op, x: View, dims: Dims) -> Loop:
    """Starts a loop over `x` that reduces `dims`; none, or an empty list, means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return op.loop(x.sizes, inner=dims or range(x.rank))


def _numeric(value: Value) -> Value:
    return value.to(torch.uint8) if value.dtype is torch.bool else value


@lowers("sum", "prims::sum")
def total(op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Argument) -> View:
    loop = rows_of(op, x, dims)
    value = loop.read(x, op.output().dtype)
    return loop.write(loop.reduce("bit_or" if value.dtype is torch.bool else "add", value))


@lowers("nansum")
def total_of_numbers(
    op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Argument
) -> View:
    loop = rows_of(op, x, dims)
    value = loop.read(x)
    value = where(isnan(value), 0, value).rounded(op.output().dtype)
    return loop.write(loop.reduce("bit_or" if value.dtype is torch.bool else "add", value))


@lowers("count_nonzero")
def count_nonzero(op: Op, x: View, dims: Dims = None) -> View:
    loop = rows_of(op, x, dims)
    return loop.write(loop.sum(loop.read(x, torch.bool).to(torch.int64)))


@lowers("trace")
def trace(op: Op, x: View) -> View:
    if x.rank != 2 or x.dtype is torch.bool:
        raise Decline
    return total(op, x.restrided([minimum(*x.sizes)], [x.strides[0] + x.strides[1]]))


@lowers("logsumexp")
def logsumexp(op: Op, x: View, dims: Dims, keepdim: bool = False) -> View:
    loop = rows_of(op, x, dims)
    value = loop.read(x, op.output().dtype)
    peak = loop.reduce("maximum", value)
    shift = where(isinf(peak), 0, peak)
    return loop.write(log(loop.sum(exp(value - shift))) + shift)


@lowers("prod", "prims::prod")
def prod(op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Argument) -> View:
    loop = rows_of(op, x, dims)
    return loop.write(loop.reduce("mul", _numeric(loop.read(x, op.output().dtype))))


@lowers("mean")
def mean(op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Argument) -> View:
    loop = rows_of(op, x, dims)
    return loop.write(loop.mean(loop.read(x, op.output().dtype)))


def _truth(combine: str) -> Lowering:
    def lowering(op: Op, x: View, dims: Dims = None, keepdim: bool = False) -> View:
        # Here an empty list reduces nothing.
        loop = op.loop(x.sizes) if dims == [] else rows_of(op, x, dims)
        return loop.write(loop.reduce(combine, loop.read(x, torch.bool)))

    return lowering


lowers("any", "_is_any_true")(_truth("bit_or"))
lowers("all", "_is_all_true")(_truth("bit_and"))

# Beyond this many candidates ATen's sort wins over comparing every pair.
_MOST_CANDIDATES = 64


@lowers("isin")
def is_among(
    op: Op,
    x: TensorOrScalar,
    candidates: TensorOrScalar,
    *,
    invert: bool = False,
    **hints: Argument,
) -> View:
    if any(isinstance(given, View) and given.dtype is torch.bool for given in (x, candidates)):
        raise Decline
    shape = op.output().sizes
    among = candidates.sizes if isinstance(candidates, View) else ()
    if shape and not proves_le(product(among), _MOST_CANDIDATES):
        raise Decline
    if isinstance(x, View):
        x = x.restrided(x.sizes + (1,) * len(among), x.strides + (0,) * len(among))
    dtype = compared_as(op)
    loop = op.loop(shape + among, inner=range(len(shape), len(shape + among)))
    value, candidate = (loop.read(given, dtype).rounded(dtype) for given in (x, candidates))
    found = loop.reduce("bit_or", value == candidate)
    return loop.write(~found if invert else found)


def _nonempty_rows(op: Op, x: View, dims: Dims) -> Loop:
    loop = rows_of(op, x, dims)
    if not proves_le(1, loop.row_length):
        raise Decline  # An empty row has no extreme, and ATen says so.
    return loop


def _first_position(loop: Loop, value: Value, extreme: Value) -> Value:
    """Finds where in the row the extreme first occurs. If it is NaN, so is the first NaN."""
    sizes = [loop.sizes[dim] for dim in loop.inner_dims]
    dtype = position_type(loop.row_length)
    position = loop.value(ravel([loop.index[dim] for dim in loop.inner_dims], sizes), dtype)
    found = (value == extreme) | isnan(value) if value.dtype.is_floating_point else value == extreme
    return loop.reduce("minimum", where(found, position, torch.iinfo(dtype).max))


def _extremes(name: str, combine: str) -> None:
    @lowers(f"a{name}", f"{name}.default", f"prims::a{name}")
    def value_only(op: Op, x: View, dims: Dims = None, keepdim: bool = False) -> View:
        loop = _nonempty_rows(op, x, dims)
        return loop.write(loop.reduce(combine, _numeric(loop.read(x))))

    @lowers(f"arg{name}")
    def position_only(op: Op, x: View, dim: Dims = None, keepdim: bool = False) -> View:
        loop = _nonempty_rows(op, x, dim)
        value = _numeric(loop.read(x))
        return loop.write(_first_position(loop, value, loop.reduce(combine, value)))

    @lowers(f"{name}.dim")
    def both(op: Op, x: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
        loop = _nonempty_rows(op, x, dim)
        value = _numeric(loop.read(x))
        extreme = loop.reduce(combine, value)
        return loop.write(extreme, 0), loop.write(_first_position(loop, value, extreme), 1)


_extremes("max", "maximum")
_extremes("min", "minimum")


@lowers("aminmax", "_aminmax")
def both_extremes(op: Op, x: View, dim: Dims = None, keepdim: bool = False) -> tuple[View, View]:
    loop = _nonempty_rows(op, x, dim)
    value = _numeric(loop.read(x))
    least, most = loop.reduce("minimum", value), loop.reduce("maximum", value)
    return loop.write(least, 0), loop.write(most, 1)


def moments(loop: Loop, value: Value, correction: Scalar = 0) -> tuple[Value, Value]:
    """Computes the row's mean and variance.

    Two passes keep the digits that a large mean would take.
    """
    center = loop.mean(value)
    deviation = value - center
    freedom = value.like(loop.row_length)
    if correction != 0:
        freedom = maximum(freedom - loop.read(correction, value.dtype), 0)
    return center, loop.sum(deviation * deviation) / freedom


@lowers("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def spread(
    op: Op, x: View, dims: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False
) -> View | tuple[View, View]:
    loop = rows_of(op, x, dims)
    center, variance = moments(loop, loop.read(x), 1 if correction is None else correction)
    value = sqrt(variance) if "std" in str(op.target) else variance
    if isinstance(op.example, torch.Tensor):
        return loop.write(value)
    return loop.write(value, 0), loop.write(center, 1)
