"""Real nodes with Python's operators, so that a formula reads as mathematics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._compat.tensors.dispatch import pristine_state
from ..editing import Inserter, example

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class RealTerm:
    """A node of a real tensor, or a constant. An operation on a node inserts another."""

    value: Node | torch.Tensor
    insert: Inserter
    # Where a constant is put when a node reads it.
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return (example(self.value) if isinstance(self.value, Node) else self.value).dtype

    def node(self) -> Node:
        if isinstance(self.value, Node):
            return self.value
        options = {"dtype": self.dtype, "device": self.device}
        return self.insert.call(aten.scalar_tensor.default, self._item(), **options)

    def call(self, op: Callable[..., Any], *others: object, **options: object) -> "RealTerm":
        operands = self, *others
        if any(isinstance(x, RealTerm) and isinstance(x.value, Node) for x in operands):
            args = [x.node() if isinstance(x, RealTerm) else x for x in operands]
            return replace(self, value=self.insert.call(op, *args, **options))
        with pristine_state():
            args = [x.value if isinstance(x, RealTerm) else x for x in operands]
            return replace(self, value=op(*args, **options))

    def constant(self, number: float) -> "RealTerm":
        return constant(number, self.insert, self.device).to(self.dtype)

    def _item(self) -> float:
        assert isinstance(self.value, torch.Tensor)
        with pristine_state():
            return self.value.item()

    def to(self, dtype: torch.dtype) -> "RealTerm":
        return self if self.dtype is dtype else self.call(aten._to_copy.default, dtype=dtype)

    def pick(self, if_true: "RealTerm", if_false: "RealTerm") -> "RealTerm":
        if not isinstance(self.value, Node):
            return if_true if self._item() else if_false
        return self.call(aten.where.self, if_true, if_false)

    def equals(self, other: "RealTerm | float") -> "RealTerm":
        return self.call(aten.eq.Tensor if isinstance(other, RealTerm) else aten.eq.Scalar, other)

    def __ge__(self, other: "RealTerm | float") -> "RealTerm":
        return self.call(aten.ge.Tensor if isinstance(other, RealTerm) else aten.ge.Scalar, other)

    def __add__(self, other: "RealTerm") -> "RealTerm":
        return self.call(aten.add.Tensor, other)

    def __sub__(self, other: "RealTerm") -> "RealTerm":
        return self.call(aten.sub.Tensor, other)

    def __mul__(self, other: "RealTerm | float") -> "RealTerm":
        return self.call(aten.mul.Tensor, other)

    def __truediv__(self, other: "RealTerm") -> "RealTerm":
        return self.call(aten.div.Tensor, other)

    def __and__(self, other: "RealTerm") -> "RealTerm":
        return self.call(aten.logical_and.default, other)

    def __or__(self, other: "RealTerm") -> "RealTerm":
        return self.call(aten.logical_or.default, other)

    def __invert__(self) -> "RealTerm":
        return self.call(aten.logical_not.default)

    def __neg__(self) -> "RealTerm":
        return self.call(aten.neg.default)

    def __abs__(self) -> "RealTerm":
        return self.call(aten.abs.default)


def constant(number: float, insert: Inserter, device: torch.device) -> RealTerm:
    """Make a float64, so that a large number overflows when it is converted and does not raise."""
    with pristine_state():
        return RealTerm(torch.tensor(number, dtype=torch.float64, device="cpu"), insert, device)


class Pair(NamedTuple):
    """The two parts of a complex tensor."""

    real: RealTerm
    imag: RealTerm
