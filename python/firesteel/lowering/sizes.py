"""Turns torch's symbolic integers into indices, and tells the launcher how to find each symbol."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from .._compat.tensors import symbols as compat
from .._core.index import maximum, minimum, symbol
from ..ir.expressions import from_sympy
from ..ir.kernel import Index
from ..ir.plan import Let, product
from ..runtime.expressions import Expression, apply

# For a size that depends on data: large enough that loops over it are planned as long ones.
_UNKNOWN_SIZE = 1024

# By class name, since torch has its own Min, Max and Mod beside sympy's.
_FUNCTIONS: dict[str, Callable[..., Index]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": lambda *args: functools.reduce(minimum, args),
    "Max": lambda *args: functools.reduce(maximum, args),
}


class SizeLets:
    def __init__(self, emit: Callable[[Let], None]) -> None:
        self.hints: dict[str, int] = {}
        self._emit = emit
        self._known: dict[sympy.Expr, Index] = {}
        self._defined: set[sympy.Symbol] = set()
        self._shape_env: Any = None

    def index(self, value: int | torch.SymInt) -> Index:
        if isinstance(value, int):
            return value
        # A size such as `n // 3` stays a formula though tracing has broadcast it as 1.
        if compat.is_guarded_to_be_one(value):
            return 1
        return self._convert(self._expression(value))

    def indices(self, values: Iterable[int | torch.SymInt]) -> tuple[Index, ...]:
        return tuple([self.index(value) for value in values])

    def difference(self, a: int | torch.SymInt, b: int | torch.SymInt) -> Index:
        """Computes `a - b`, for two numbers that may share a symbol which nothing defines."""
        if isinstance(a, int) and isinstance(b, int):
            return a - b
        return self._convert(sympy.expand(self._expression(a) - self._expression(b)))

    def is_defined(self, value: compat.Symbolic | int) -> bool:
        return isinstance(value, int) or self._expression(value).free_symbols <= self._defined

    def define(self, found: Iterable[tuple[compat.Symbolic, Expression]]) -> None:
        """Learns symbols from pairs of a traced number and the way to get it at run time."""
        waiting = [(self._expression(number), value) for number, value in found]
        waiting.sort(key=lambda entry: not entry[0].is_Symbol)
        while len(unsolved := [e for e in waiting if not self._solve(*e)]) < len(waiting):
            waiting = unsolved
        for expr, value in waiting:
            # Its symbols stay unknown, but it can be used whole.
            if expr.is_integer and expr not in self._known:
                self._name(expr, f"e{len(self._known)}", value)

    def _solve(self, expr: sympy.Expr, value: Expression) -> bool:
        unknown = expr.free_symbols - self._defined
        if len(unknown) != 1:
            return not unknown
        (wanted,) = unknown
        if expr != wanted:
            if not expr.is_integer:
                return False
            rest, term = expr.as_independent(wanted, as_Add=True)
            factor = term / wanted
            if factor.has(wanted) or not factor.is_integer or not factor.is_nonzero:
                return False
            value = apply("floordiv", apply("sub", value, from_sympy(rest)), from_sympy(factor))
        self._defined.add(wanted)
        if wanted.is_integer:
            self._name(wanted, wanted.name, value)
        else:
            self._emit(Let(wanted.name, value))
        return True

    def _expression(self, value: compat.Symbolic | int) -> sympy.Expr:
        if not isinstance(value, int):
            self._shape_env = compat.shape_env_of(value)
        return compat.expression(value)

    def _convert(self, expr: sympy.Expr) -> Index:
        if expr.is_Integer:
            return int(expr)
        if expr in self._known:
            return self._known[expr]
        function = _FUNCTIONS.get(type(expr).__name__)
        if function and all(arg.is_integer for arg in expr.args):
            self._known[expr] = function(*map(self._convert, expr.args))
        elif expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            self._known[expr] = product([self._convert(expr.base)] * int(expr.exp))
        elif unknown := expr.free_symbols - self._defined:
            raise ValueError(f"nothing before it gives a value to {sorted(map(str, unknown))}")
        else:
            self._name(expr, f"e{len(self._known)}", apply("int", from_sympy(expr)))
        return self._known[expr]

    def _name(self, expr: sympy.Expr, name: str, value: Expression) -> None:
        low, high = compat.integer_bounds(self._shape_env, expr)
        hint = compat.example_value(self._shape_env, expr)
        if hint is None:
            hint = _UNKNOWN_SIZE if low is None else max(_UNKNOWN_SIZE, low)
            hint = hint if high is None else min(hint, high)
        self.hints[name] = hint
        self._known[expr] = symbol(name, low, high)
        self._emit(Let(name, value))
