"""Handing a lazy tensor's memory to code that reads and writes it without torch's dispatcher.

The storage is given a `home`, which is mutable. A trace reads a copy of it. While an array or a
plain tensor lies in it, ops write to it at once. A bare address has no lifetime to follow, so the
storage then keeps its home for good, and each run copies the new contents there.
"""

import torch

from .memory import Alias, data_of, real
from .state import lock


def lend(alias: Alias) -> torch.Tensor:
    """Make a plain tensor that shares its memory with the lazy one for as long as it lives."""
    cell = alias.cell
    with lock:
        contents = data_of(cell)
        if cell.home is None:
            # Pending reads, and other storages, may share the old contents.
            cell.home = contents.untyped_storage().clone()
            cell.contents, cell.is_addressed = cell.layout.over(cell.home), False
        cell.snapshot = None
        return real(alias)


def lend_address(alias: Alias) -> torch.Tensor:
    """Lend the memory as `lend` does, and keep it at its address for good."""
    with lock:
        tensor = lend(alias)
        alias.cell.is_addressed = True
        return tensor
