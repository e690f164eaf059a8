"""What a lowering writes a kernel with."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch.fx import Node

from .._core.index import Expr, bounds, proves_le, var
from ..ir.body import Body, pruned
from ..ir.dtypes import compute_type
from ..ir.kernel import Access, Failure, Index, Instr, Kernel, bound_var
from ..ir.ops import IDENTITIES
from ..ir.plan import View, product
from ..ir.value import Operand, Value, lift, where
from .draft import Decline, RuntimeScalar, TensorOrScalar

Coordinates = Sequence[Index]


class LoweredOp(Protocol):
    """What a loop needs of the op whose kernel it writes."""

    node: Node

    @property
    def device(self) -> torch.device: ...

    def output(self, position: int | None = None) -> View: ...

    def item(self, tensor: View) -> Index | RuntimeScalar: ...


class Loop:
    """A nest over `sizes`. The dims in `inner` form the rows that reductions and scans sweep.

    Values come out of memory in their compute type, and are rounded to the tensor's going back.
    """

    def __init__(self, op: LoweredOp, sizes: Sequence[Index], inner: Collection[int]) -> None:
        self.sizes = tuple(sizes)
        self.inner_dims = sorted({dim % len(sizes) for dim in inner}) if sizes else []
        self.outer_dims = [dim for dim in range(len(sizes)) if dim not in self.inner_dims]
        # Named after the dim, so that a chain of ops on one shape fuses with no substitution.
        self.index: list[Index] = [
            0 if size in (0, 1) else var(f"i{dim}", size) for dim, size in enumerate(sizes)
        ]
        self.row_length = product([sizes[dim] for dim in self.inner_dims])
        self._op = op
        self._body = Body()
        self.in_range: list[Value] = []  # For each index that `checked` has taken, whether it is.
        self._outer = self._vars(self.outer_dims)
        self._inner = self._vars(self.inner_dims) if self.row_length != 0 else ()

    def finish(self) -> Kernel | None:
        body = pruned(self._body.instrs)
        if not body or any(self.sizes[dim] == 0 for dim in self.outer_dims):
            return None
        return Kernel(self._outer, self._inner, body, self._op.device, (self._op.node.name,))

    # Reading

    def value(self, operand: Operand, dtype: torch.dtype = torch.int64) -> Value:
        """Turns a number or an index into a value."""
        return lift(self._body, operand, dtype)

    def read(self, operand: TensorOrScalar, dtype: torch.dtype | None = None) -> Value:
        """Reads a number, or a tensor broadcast to this point, and converts it as eager would."""
        if isinstance(operand, View) and operand.device != self._op.device:
            dtype, operand = dtype or operand.dtype, self._op.item(operand)
        if isinstance(operand, View):
            element = self.load(operand, self._broadcast(operand))
            return element if dtype in (None, operand.dtype) else element.rounded(dtype)
        if dtype is None:
            raise TypeError("reading a number needs a dtype")
        if isinstance(operand, RuntimeScalar):
            given = Value(self._body, Instr("scalar", torch.float64, (), operand.name))
            return given.to(compute_type(dtype))
        if not isinstance(operand, int | float | Expr):
            raise Decline
        return self.value(operand, compute_type(dtype))

    def read_along(self, tensor: View, *dims: int) -> Value:
        """Reads from a tensor whose dims are these of the loop, as a per-channel weight's are."""
        return self.load(tensor, [self.index[dim] for dim in dims])

    def load(self, tensor: View, coordinates: Coordinates, mask: Value | None = None) -> Value:
        """Loads an element, or zero where the mask is false."""
        if tensor.device != self._op.device:
            raise Decline
        if 0 in tensor.sizes or (mask is not None and mask.constant is False):
            return self.value(0, compute_type(tensor.dtype))
        access = Access(tensor.buffer, tensor.address(coordinates))
        element = Value(self._body, Instr("load", tensor.dtype, _mask_args(mask), access))
        return element.to(compute_type(tensor.dtype))

    # Computed coordinates

    def at(self, replaced: dict[int, Index]) -> list[Index]:
        """Returns this point, with some coordinates replaced."""
        return [replaced.get(dim, coordinate) for dim, coordinate in enumerate(self.index)]

    def bind(self, value: Value, extent: Index) -> Index:
        """Turns a value that is known to lie in `range(extent)` into a coordinate."""
        if extent in (0, 1):
            return 0
        bound = Instr("bind", torch.int64, (value.to(torch.int64).position,), extent)
        return bound_var(self._body.add(bound), extent)

    def checked(self, value: Value, extent: Index, failure: Failure, wraps: bool = False) -> Index:
        """Turns an index from the user's data into a coordinate.

        Out of range, the launch raises.
        """
        if not proves_le(1, extent):
            raise Decline  # There may be no element to read in place of the bad one.
        value = value.to(torch.int64)
        if wraps:
            value = where(value < 0, value + extent, value)
        inside = (value >= 0) & (value < extent)
        self.check(inside, failure)
        self.in_range.append(inside)
        return self.bind(where(inside, value, 0), extent)

    def within(self, position: Index, extent: Index) -> tuple[Index, Value]:
        """Turns any position into a coordinate, and a mask of where that is in range."""
        inside = both(self.less(-1, position), self.less(position, extent))
        if inside.constant is not None:
            return position, inside
        return self.bind(self.value(position), extent), inside

    def less(self, a: Index, b: Index) -> Value:
        """Computes `a < b`, as a constant where that is certain."""
        if proves_le(a + 1, b) or proves_le(b, a):
            return self.value(proves_le(a + 1, b), torch.bool)
        ends = (*bounds(a), *bounds(b))
        fits = all(end is not None and abs(end) < 2**31 for end in ends)
        dtype = torch.int32 if fits else torch.int64
        return self.value(a, dtype) < self.value(b, dtype)

    def check(self, condition: Value, failure: Failure) -> None:
        if self.row_length != 0:
            self._body.add(Instr("check", torch.bool, (condition.position,), failure))

    # Along the row

    def reduce(self, combine: str, value: Value) -> Value:
        identity = value.like(IDENTITIES[combine](value.dtype))
        if self.row_length == 0:
            return identity
        if not self._inner:
            return identity + value if combine == "add" else value
        return Value(self._body, Instr("reduce", value.dtype, (value.position,), combine))

    def sum(self, value: Value) -> Value:
        return self.reduce("add", value)

    def mean(self, value: Value) -> Value:
        return self.sum(value) / self.row_length

    def scan(self, combine: str, value: Value) -> Value:
        if not self._inner:
            return self.reduce(combine, value)
        return Value(self._body, Instr("scan", value.dtype, (value.position,), combine))

    # Writing

    def write(self, value: Value, output: int | None = None) -> View:
        """Stores to the op's result, or to one of several."""
        tensor = self._op.output(output)
        self.store(tensor, value)
        return tensor

    def store(
        self,
        tensor: View,
        value: Value,
        coordinates: Coordinates | None = None,
        mask: Value | None = None,
    ) -> None:
        """Stores a value, by default at this point, or per row if the tensor lacks inner dims."""
        if coordinates is None and tensor.rank == len(self.sizes):
            coordinates = self._broadcast(tensor)
        elif coordinates is None:
            coordinates = [self.index[dim] for dim in self.outer_dims]
        self._write(
            "store", tensor, value, Access(tensor.buffer, tensor.address(coordinates)), mask
        )

    def scatter(
        self,
        tensor: View,
        value: Value,
        coordinates: Coordinates,
        combine: str | None,
        mask: Value | None = None,
    ) -> None:
        """Writes or combines a value.

        Only points of one row may meet, so make indexed dims inner.
        """
        if self.row_length != 0:
            access = Access(tensor.buffer, tensor.address(coordinates), combine)
            self._write("scatter", tensor, value, access, mask)

    def _write(
        self, op: str, tensor: View, value: Value, access: Access, mask: Value | None
    ) -> None:
        if 0 in tensor.sizes or (mask is not None and mask.constant is False):
            return
        if any(stride == 0 and size != 1 for size, stride in zip(tensor.sizes, tensor.strides)):
            raise Decline  # Its elements share memory.
        args = (value.to(tensor.dtype).position, *_mask_args(mask))
        self._body.add(Instr(op, tensor.dtype, args, access))

    def _vars(self, dims: list[int]) -> tuple[Expr, ...]:
        return tuple([v for dim in dims if isinstance(v := self.index[dim], Expr)])

    def _broadcast(self, tensor: View) -> list[Index]:
        trailing = self.index[len(self.index) - tensor.rank :]
        return [0 if size == 1 else at for size, at in zip(tensor.sizes, trailing, strict=True)]


def both(a: Value, b: Value) -> Value:
    """Computes `a & b`, decided now where one of them is a constant."""
    if a.constant is not None:
        return b if a.constant else a
    return a & b if b.constant is None else both(b, a)


def _mask_args(mask: Value | None) -> tuple[int, ...]:
    return () if mask is None or mask.constant is True else (mask.position,)
