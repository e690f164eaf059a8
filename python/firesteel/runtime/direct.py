"""A block that runs without AOTAutograd's wrappers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._compat.runtime import increment_versions
from .replay import Boxed


@dataclass(frozen=True, slots=True)
class Direct:
    """A loaded program, and the little that the wrappers would have done around it."""

    run: Boxed
    # The inputs whose version counters rise.
    written: tuple[int, ...]
    # For each result with sizes that vary, its position and the function that tells Dynamo so.
    marks: tuple[tuple[int, Callable[[object], None]], ...]

    def __call__(self, args: list[object]) -> Sequence[object]:
        if self.written:
            increment_versions([args[at] for at in self.written])
        results = self.run(args)
        for at, mark in self.marks:
            mark(results[at])
        return results
