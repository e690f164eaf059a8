"""A block that runs without AOTAutograd's wrappers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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
    # For each input that wraps tensors, as a quantised weight does, the names of those it gives.
    opened: Mapping[int, tuple[str, ...]] = field(default_factory=dict)

    def __call__(self, args: list[object]) -> Sequence[object]:
        if self.written:
            increment_versions([args[at] for at in self.written])
        for at in sorted(self.opened, reverse=True):
            args[at : at + 1] = [operator.attrgetter(name)(args[at]) for name in self.opened[at]]
        results = self.run(args)
        for at, mark in self.marks:
            mark(results[at])
        return results
