"""The sympy expressions behind symbolic sizes and floats."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

# Has Dynamo trace the frame again, with the floats given to `make_constant` as constants.
RetraceForFloats = TensorifyScalarRestartAnalysis


def expression_of(scalar: Any) -> Any:
    """In the light of the guards so far. None for the ragged size of a real nested tensor."""
    return getattr(scalar.node, "expr", None)


def original_expression(scalar: Any) -> Any:
    """As it was made, before guards and assertions replaced any symbol."""
    return getattr(scalar.node, "_expr", None)


def range_text(scalar: Any, symbol: Any) -> str:
    bounds = scalar.node.shape_env.var_to_range.get(symbol)
    kind = symbol.name.rstrip("0123456789")
    return kind if bounds is None else f"{kind}[{bounds.lower},{bounds.upper}]"


def python_source(expression: Any) -> str:
    """To be run among `python_names()`, with a variable for each symbol."""
    return PythonPrinter().doprint(expression)


def python_names() -> dict[str, Any]:
    return dict(SYMPY_INTERP)


def input_float_name(scalar: Any) -> str | None:
    """The name of the symbol, if this is a Python float that Dynamo passes in a tensor."""
    symbol = original_expression(scalar)
    return symbol.name if symbol.is_Symbol and symbol_is_type(symbol, SymT.FLOAT) else None


def make_constant(name: str) -> None:
    TensorifyState.specialize(name)


def will_be_constant(name: str) -> bool:
    return TensorifyState.should_specialize(name)


@contextmanager
def floats_hidden(names: Iterable[str]) -> Iterator[None]:
    """AOTAutograd makes a constant of each float of the frame that its own graph does not use."""
    hidden = set(names) - TensorifyState.force_specializations
    TensorifyState.force_specializations |= hidden
    try:
        yield
    finally:
        TensorifyState.force_specializations -= hidden
