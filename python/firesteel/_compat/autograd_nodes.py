"""Autograd's nodes, by when they were made."""

from collections.abc import Iterable
from typing import Any

import torch

# This thread numbers its nodes in order. One that accumulates into a leaf has the largest number.
next_node_number = torch._C._autograd._get_sequence_nr
running_node = torch._C._current_autograd_node


def nodes_since(first: int, values: Iterable[Any]) -> set[Any]:
    """The nodes behind these values that this thread has made, from the number `first` on."""
    made = range(first, next_node_number())
    found: set[Any] = set()
    waiting: list[Any] = [x.grad_fn for x in values if isinstance(x, torch.Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() in made:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
