"""Counts that depend on a block's symbolic sizes, in a form that holds for each of its uses."""

from collections.abc import Sequence
from typing import NamedTuple

import sympy
import torch

from .examples import example_size
from .symbols import shape_env_of


class Portable(NamedTuple):
    typical: int
    # Of the block's symbolic sizes, named by position. None if it does not depend on those alone.
    formula: sympy.Expr | None = None

    @classmethod
    def of(cls, count: int | torch.SymInt, sizes: Sequence[torch.SymInt]) -> "Portable":
        if isinstance(count, int) or not count.node.expr.free_symbols:
            return cls(example_size(count))
        names = {size.node.expr: _name(at) for at, size in enumerate(sizes)}
        if not count.node.expr.free_symbols <= names.keys():
            return cls(example_size(count))
        by_symbol = {symbol: name for symbol, name in names.items() if symbol.is_Symbol}
        return cls(example_size(count), count.node.expr.xreplace(by_symbol))

    def at(self, sizes: Sequence[torch.SymInt]) -> int | torch.SymInt:
        """Give the count for a use of the block that has these sizes. It adds no guard."""
        values = {_name(at): size.node.expr for at, size in enumerate(sizes)}
        if self.formula is None or not self.formula.free_symbols <= values.keys():
            return self.typical
        expression = self.formula.xreplace(values)
        symbols = shape_env_of(sizes[0])
        hint = expression.xreplace(symbols.backed_var_to_val)
        if not getattr(hint, "is_Integer", isinstance(hint, int)):
            return self.typical
        return symbols.create_symintnode(expression, hint=int(hint))


def _name(position: int) -> sympy.Symbol:
    return sympy.Symbol(f"size{position}", integer=True, positive=True)
