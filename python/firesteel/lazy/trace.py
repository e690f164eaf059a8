"""A thread's pending work, and the storages that wait for it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._compat.tensors.dispatch import pristine_state, tensors_in
from .._core.graph import Wiring
from .layout import LazyLayout
from .nodes import Data, Node, primitive


@dataclass(slots=True, eq=False)
class Pending:
    trace: "Tape"
    row: int


@dataclass(frozen=True, slots=True)
class Failed:
    message: str


class Cell:
    """A storage. A write gives it new contents, and leaves the old ones unless they are `home`."""

    __slots__ = ("__weakref__", "contents", "home", "is_addressed", "layout", "snapshot")

    # These two are set once it has a home. The first says whether its address was handed out.
    is_addressed: bool
    # The copy of its home that a trace reads.
    snapshot: Pending | None

    def __init__(self, layout: LazyLayout, contents: torch.Tensor | None = None) -> None:
        # Always dense.
        self.layout = layout
        # A tensor, `Pending` or `Failed`.
        self.contents: Any = contents
        # Memory that has been lent out.
        self.home: torch.UntypedStorage | None = None

    def is_lent(self) -> bool:
        """Whether somebody may look at its home at any time. It gives up one that nobody needs."""
        if self.home is None or type(self.contents) is not torch.Tensor:
            return False
        if tensors_in(self.home) > 1:
            return True
        if not self.is_addressed:
            self.home = None
        return False

    def settle(self, value: torch.Tensor | Failed) -> None:
        """Take what a run has computed."""
        if self.home is not None and isinstance(value, torch.Tensor):
            with pristine_state():
                value = self.layout.over(self.home).copy_(value)
        self.contents = value


class Tape:
    def __init__(self) -> None:
        self.wiring = Wiring()
        self.nodes: list[Node] = []
        # The tensor or number of each `Data` and `Scalar` row.
        self.inputs: dict[int, Any] = {}
        # Weak, so that a result that nobody holds is not computed.
        self.cells: list[weakref.ref[Cell]] = []
        # The size of the copies and random numbers that only the trace keeps alive.
        self.held_bytes = 0
        self.default_dtype = torch.get_default_dtype()
        self.has_run = False
        self._entered: dict[int, Pending] = {}

    def push(self, node: Node, operands: Sequence[int]) -> int:
        self.nodes.append(node)
        return self.wiring.push(node.label, operands)

    def push_input(self, node: Node, value: torch.Tensor | float) -> int:
        row = self.push(node, ())
        self.inputs[row] = value
        return row

    def enter(self, data: torch.Tensor, layout: LazyLayout) -> Pending:
        entered = self._entered.get(id(data))
        if entered is None:
            row = self.push_input(primitive(Data, layout), data)
            entered = self._entered[id(data)] = Pending(self, row)
        return entered

    def assign(self, cell: Cell, row: int) -> None:
        cell.contents = Pending(self, row)
        self.cells.append(weakref.ref(cell))

    def waiting(self) -> list[Cell]:
        cells = dict.fromkeys(cell for ref in self.cells if (cell := ref()) is not None)
        return [c for c in cells if type(c.contents) is Pending and c.contents.trace is self]

    def close(self) -> None:
        """Drop all that the trace holds, since views remember the trace that they were made in."""
        self.has_run = True
        del self.wiring, self.nodes, self.inputs, self.cells, self._entered
