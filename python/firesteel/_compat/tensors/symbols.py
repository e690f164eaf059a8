"""torch's symbolic numbers, seen as sympy expressions."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, statically_known_true
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

from ..internals import internal

Expr = sympy.Expr
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def expression(value: Symbolic | int) -> sympy.Expr:
    return sympy.Integer(value) if isinstance(value, int) else value.node.expr


def expression_of(scalar: Symbolic) -> Any:
    """Get its expression under the guards so far. None for a real nested tensor's ragged size."""
    return getattr(scalar.node, "expr", None)


def original_expression(scalar: Symbolic) -> Any:
    """Get its expression as it was made, before guards and assertions replaced any symbol."""
    return getattr(scalar.node, "_expr", None)


def range_text(scalar: Symbolic, symbol: sympy.Symbol) -> str:
    bounds = shape_env_of(scalar).var_to_range.get(symbol)
    kind = symbol.name.rstrip("0123456789")
    return kind if bounds is None else f"{kind}[{bounds.lower},{bounds.upper}]"


def shape_env_of(value: Symbolic) -> ShapeEnv:
    assert value.node.shape_env is not None
    return value.node.shape_env


def integer_bounds(shape_env: ShapeEnv, expr: sympy.Expr) -> tuple[int | None, int | None]:
    known = shape_env.bound_sympy(expr)
    low, high = (
        int(end) if isinstance(end, sympy.Integer) and abs(end) < 2**62 else None
        for end in (known.lower, known.upper)
    )
    return low, high


def example_value(shape_env: ShapeEnv, expr: sympy.Expr) -> int | None:
    """Evaluate it for the call being traced, without a guard. None when it depends on data."""
    value = expr.xreplace(shape_env.backed_var_to_val)
    return int(value) if isinstance(value, int | sympy.Integer) else None


def is_ragged(value: object) -> bool:
    """Whether it is the size of a nested tensor's ragged dim, which is a SymInt but no number."""
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()


def is_guarded_to_be_one(value: torch.SymInt) -> bool:
    return bool(value.node.hint == 1 and statically_known_true(value == 1))


def python_source(expr: sympy.Expr) -> str:
    """Write it as Python, to be run among `python_names()`, with a variable for each symbol."""
    return PythonPrinter().doprint(expr)


def python_names() -> dict[str, Any]:
    return dict(SYMPY_INTERP)


def is_read_from_input(shape_env: ShapeEnv, symbol: sympy.Symbol) -> bool:
    """Whether it stands for a Python float or for the contents of a 0-d input, and has a value."""
    sources = shape_env.var_to_sources.get(symbol, ())
    item = internal("torch._dynamo.source:CallMethodItemSource")
    is_item = any(type(source) is item for source in sources)
    return is_item or symbol_is_type(symbol, SymT.FLOAT)


def contents_of(example: object) -> Symbolic | None:
    """Get the scalar that `item` gives for a fake tensor, if it has one."""
    return getattr(example, "_item_memo", None)
