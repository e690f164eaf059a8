"""The sizes that a compiled block is right for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._compat.dynamo import shape_guards


@dataclass(frozen=True, slots=True)
class Guards:
    """A condition on a block's symbolic sizes that names them by position, so it travels."""

    expression: str
    size_count: int

    def hold_for(self, example_inputs: Sequence[object]) -> bool:
        """Whether they hold in this call. Asking leaves no trace."""
        sizes = shape_guards.symbolic_scalars(example_inputs)
        values = shape_guards.example_values(sizes)
        if values is None or len(values) != self.size_count:
            return False
        return shape_guards.evaluate(self.expression, values)

    def install(self, example_inputs: Sequence[object]) -> None:
        """Have Dynamo check them before every later call."""
        shape_guards.evaluate(self.expression, shape_guards.symbolic_scalars(example_inputs))


@dataclass(frozen=True, slots=True)
class SameSymbols:
    """For guards that cannot be written down: they are in place for these symbols and no others."""

    identity: tuple[Any, ...]

    def hold_for(self, example_inputs: Sequence[object]) -> bool:
        return self.identity == shape_guards.identity(shape_guards.symbolic_scalars(example_inputs))

    def install(self, example_inputs: Sequence[object]) -> None:
        pass


class GuardWatch:
    """Made before compiling a block, and asked afterwards what that came to rely on."""

    def __init__(self, example_inputs: Sequence[object]) -> None:
        self._sizes = shape_guards.symbolic_scalars(example_inputs)
        self._guard_count = shape_guards.guard_count()

    def finish(self) -> Guards | SameSymbols | None:
        """None if it relied on a value that the block itself reads out of a tensor."""
        if shape_guards.guards_other_symbols(self._sizes, since=self._guard_count):
            return None
        expression = shape_guards.describe(self._sizes)
        if expression is None:
            return SameSymbols(shape_guards.identity(self._sizes))
        return Guards(expression, len(self._sizes))
