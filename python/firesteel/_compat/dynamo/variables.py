"""Names for the objects of a Dynamo trace, whose own types differ between versions."""

from collections.abc import Callable, Sequence
from typing import Any

# A VariableTracker: what stands for a Python value during a trace.
Variable = Any
# An instruction translator: what traces one function.
Translator = Any
Args = Sequence[Variable]
Kwargs = dict[str, Variable]
Traces = Callable[..., Variable]
