"""torch's symbolic numbers, seen as sympy expressions."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def expression(value: Symbolic | int) -> sympy.Expr:
    return sympy.Integer(value) if isinstance(value, int) else value.node.expr


def shape_env_of(value: Symbolic) -> Any:
    return value.node.shape_env


def integer_bounds(shape_env: Any, expr: sympy.Expr) -> tuple[int | None, int | None]:
    known = shape_env.bound_sympy(expr)
    low, high = (
        int(end) if isinstance(end, sympy.Integer) and abs(end) < 2**62 else None
        for end in (known.lower, known.upper)
    )
    return low, high


def example_value(shape_env: Any, expr: sympy.Expr) -> int | None:
    """Its value in the call being traced, without a guard. None when it depends on data."""
    value = expr.xreplace(shape_env.backed_var_to_val)
    return int(value) if isinstance(value, int | sympy.Integer) else None


def is_ragged(value: Any) -> bool:
    """The size of a nested tensor's ragged dim, which is a SymInt but no number."""
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()


def is_guarded_to_be_one(value: torch.SymInt) -> bool:
    return bool(value.node.hint == 1 and statically_known_true(value == 1))


def python_text(expr: sympy.Expr) -> str:
    """Needs `math`, `torch` and the expression's symbols in scope."""
    return PythonPrinter().doprint(expr)
