"""A user's own Triton kernel, launched by Triton as it would be in eager."""

import functools
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._compat.ops.definitions import kernel_home
from .program import CompiledKernel

Grid = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class UserKernel(CompiledKernel):
    """Loads as a function of its grids, one for each config, and a dict of its arguments."""

    kernel: Any  # What `triton.jit` or `triton.autotune` returned.
    constants: Mapping[str, object]
    named: frozenset[str]  # The arguments that the user passed by keyword.

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it by name. The key of its block holds a hash of its source."""
        if (home := kernel_home(self.kernel)) is None:
            raise pickle.PicklingError("another process could not find this Triton kernel")
        return _found_at, (*home, self.constants, self.named)

    def load(self) -> Callable[..., None]:
        return self.launch

    def launch(self, grids: Sequence[Grid], arguments: Mapping[str, object]) -> None:
        given = {**self.constants, **arguments}
        # An autotuner's `restore_value` and `reset_to_zero` look for arguments by position.
        leading = []
        for name in self.kernel.arg_names:
            if name in self.named or name not in given:
                break
            leading.append(given.pop(name))
        grid = tuple(grids[0]) if len(grids) == 1 else functools.partial(self._grid_for, grids)
        self.kernel[grid](*leading, **given)

    def _grid_for(self, grids: Sequence[Grid], chosen: Mapping[str, object]) -> Grid:
        fitting = [
            (len(config.kwargs), tuple(grid))
            for config, grid in zip(self.kernel.configs, grids, strict=True)
            if all(chosen.get(name) == value for name, value in config.kwargs.items())
        ]
        return max(fitting, key=lambda entry: entry[0])[1]


def _found_at(
    module: str, name: str, constants: Mapping[str, object], named: frozenset[str]
) -> UserKernel:
    return UserKernel(getattr(sys.modules[module], name), constants, named)
