"""Sums, extremes and moments over some dims."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._core.index import dot, proves_le
from ...ir.kernel import Index
from ...ir.math import isnan, maximum, sqrt, where
from ...ir.plan import View, product
from ...ir.value import Value
from ..draft import Decline
from ..loop import Loop
from ..op import Family, Op

lowers = Family()

Dims = int | Sequence[int] | None


def rows_of(op: Op, x: View, dims: Dims) -> Loop:
    """A loop over `x` that reduces `dims`; none, or an empty list, means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return op.loop(x.sizes, inner=dims or range(x.rank))


def _numeric(value: Value) -> Value:
    return value.to(torch.uint8) if value.dtype is torch.bool else value


@lowers("sum", "prims::sum")
def total(op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> View:
    loop = rows_of(op, x, dims)
    value = loop.read(x, op.output().dtype)
    return loop.write(loop.reduce("bit_or" if value.dtype is torch.bool else "add", value))


@lowers("prod", "prims::prod")
def prod(op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> View:
    loop = rows_of(op, x, dims)
    return loop.write(loop.reduce("mul", _numeric(loop.read(x, op.output().dtype))))


@lowers("mean")
def mean(op: Op, x: View, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> View:
    loop = rows_of(op, x, dims)
    return loop.write(loop.mean(loop.read(x, op.output().dtype)))


def _truth(combine: str) -> Any:
    def lowering(op: Op, x: View, dims: Dims = None, keepdim: bool = False) -> View:
        # Here an empty list reduces nothing.
        loop = op.loop(x.sizes) if dims == [] else rows_of(op, x, dims)
        return loop.write(loop.reduce(combine, loop.read(x, torch.bool)))

    return lowering


lowers("any")(_truth("bit_or"))
lowers("all")(_truth("bit_and"))


def _nonempty_rows(op: Op, x: View, dims: Dims) -> Loop:
    loop = rows_of(op, x, dims)
    if not proves_le(1, loop.row_length):
        raise Decline  # An empty row has no extreme, and ATen says so.
    return loop


def _first_position(loop: Loop, value: Value, extreme: Value) -> Value:
    """Where in the row the extreme first occurs. If it is NaN, so is the first NaN."""
    sizes = [loop.sizes[dim] for dim in loop.inner_dims]
    strides: list[Index] = [product(sizes[at + 1 :]) for at in range(len(sizes))]
    dtype = torch.int32 if proves_le(loop.row_length, 2**31 - 1) else torch.int64
    position = loop.value(dot([loop.index[dim] for dim in loop.inner_dims], strides), dtype)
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


def moments(loop: Loop, value: Value, correction: Any = 0) -> tuple[Value, Value]:
    """The row's mean and variance. Two passes keep the digits that a large mean would take."""
    center = loop.mean(value)
    deviation = value - center
    freedom = value.like(loop.row_length)
    if correction != 0:
        freedom = maximum(freedom - loop.read(correction, value.dtype), 0)
    return center, loop.sum(deviation * deviation) / freedom


@lowers("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def spread(
    op: Op, x: View, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> View | tuple[View, View]:
    loop = rows_of(op, x, dims)
    center, variance = moments(loop, loop.read(x), 1 if correction is None else correction)
    value = sqrt(variance) if "std" in str(op.node.target) else variance
    if isinstance(op.example, torch.Tensor):
        return loop.write(value)
    return loop.write(value, 0), loop.write(center, 1)
