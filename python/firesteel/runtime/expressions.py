"""Arithmetic on sizes and other numbers, as trees that a program or a file can hold."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class Variable:
    """Stands for the value that has this name when the program runs."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Apply:
    """Applies one of `FUNCTIONS` to its operands."""

    function: str
    operands: tuple["Expression", ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.operands))})"


Expression = int | float | Variable | Apply


def _folded(function: Callable[[float, float], float]) -> Callable[..., float]:
    return lambda *operands: functools.reduce(function, operands)


def _is_dense(*layout: int) -> int:
    """Says whether sizes, followed by their strides, fill a range of addresses."""
    rank, expected = len(layout) // 2, 1
    for stride, size in sorted(zip(layout[rank:], layout[:rank])):
        if size > 1 and stride != expected:
            return 0
        expected *= max(size, 1)
    return 1


_OPERATORS = ("sub", "floordiv", "mod", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_MATH = ("floor", "ceil", "trunc", "sqrt", "exp", "log", "log2")
_ANGLES = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh")

# Each means what it does in Python. Saved files use these names, so none may change or go.
FUNCTIONS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {
        **{name: getattr(operator, name) for name in _OPERATORS},
        **{name: getattr(math, name) for name in _MATH + _ANGLES},
        **{function.__name__: function for function in (min, max, abs, round, int, float)},
        "add": _folded(operator.add),
        "mul": _folded(operator.mul),
        "bitwise_and": _folded(operator.and_),
        "bitwise_or": _folded(operator.or_),
        "bitwise_xor": _folded(operator.xor),
        "all": lambda *operands: all(operands),
        "any": lambda *operands: any(operands),
        "negation": operator.not_,
        "where": lambda condition, a, b: a if condition else b,
        "is_dense": _is_dense,
        "size": torch.Tensor.size,
        "stride": torch.Tensor.stride,
        "storage_offset": torch.Tensor.storage_offset,
    }
)


def apply(function: str, *operands: Expression) -> Apply:
    return Apply(function, operands)


def value_of(expression: Expression, values: Mapping[str, object]) -> Any:
    """Evaluates an expression, with `values` for its variables."""
    if isinstance(expression, Apply):
        return FUNCTIONS[expression.function](*[value_of(x, values) for x in expression.operands])
    return values[expression.name] if isinstance(expression, Variable) else expression


def parts_of(expression: Expression) -> Iterator[Expression]:
    """Yields an expression and all that is inside it."""
    yield expression
    if isinstance(expression, Apply):
        for operand in expression.operands:
            yield from parts_of(operand)


def variables_of(expression: Expression) -> frozenset[str]:
    return frozenset(part.name for part in parts_of(expression) if isinstance(part, Variable))
