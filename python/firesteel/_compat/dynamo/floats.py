"""Python floats that Dynamo passes in tensors, and having it make constants of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.utils._sympy.symbol import SymT, symbol_is_type

from ..tensors.symbols import original_expression

# Has Dynamo trace the frame again, with the floats given to `make_constant` as constants.
RetraceForFloats = TensorifyScalarRestartAnalysis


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
