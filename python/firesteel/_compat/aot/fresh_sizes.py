"""The symbols of a finished trace, made again for another one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ..tensors.symbols import expression, original_expression, python_names, python_source


class FreshSizes:
    def __init__(self, first: Mapping[sympy.Expr, int], values: Sequence[int]) -> None:
        """`first` has each old symbol with its value then, and `values` have theirs now."""
        self._shapes = shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        made = [
            shapes.create_symbol(value, LocalSource(f"t{at}"), DimDynamic.DYNAMIC)
            for at, value in enumerate(values)
        ]
        self._renamed = dict(zip(first, made))
        self._now = dict(zip(first, values))
        self._then = {new: value for new, value in zip(made, first.values()) if new.is_Symbol}
        self._spelled = {
            x: sympy.Symbol(f"L['t{made.index(x)}']", integer=True) for x in self._then
        }
        self._all = [*map(self.size, first)]
        self.symbols = [x for x in self._all if isinstance(x, torch.SymInt)]

    def size(self, old: sympy.Expr | int) -> torch.SymInt | int:
        if isinstance(old, int):
            return old
        hint = int(old.xreplace(self._now))
        return self._shapes.create_symintnode(old.xreplace(self._renamed), hint=hint)

    def in_first_trace(self, size: torch.SymInt) -> int:
        return int(original_expression(size).xreplace(self._then))

    def source(self, sizes: Sequence[torch.SymInt]) -> str:
        """Write a tuple of sizes for `size_function`."""
        spelled = (expression(x).xreplace(self._spelled) for x in sizes)
        return f"({''.join(f'{python_source(x)},' for x in spelled)})"

    def guards(self) -> str:
        """Write for `size_function` all that tracing and compiling have relied on."""
        given: Any = self._all
        return self._shapes.produce_guards_expression(given, ignore_static=False) or "True"


def size_function(source: str) -> Callable[[Sequence[int]], Any]:
    """Make an expression of `FreshSizes` a function of the symbols' values."""
    function = eval(f"lambda L: {source}", python_names())
    return lambda values: function({f"t{at}": value for at, value in enumerate(values)})
