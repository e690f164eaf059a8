from collections.abc import Iterable, Sequence
from typing import Any, final

from torch.fx import Node

__all__ = ["EditTracker", "Table", "Wiring", "copy_forward_origins", "read_nodes", "seq_nr_owners"]

def seq_nr_owners(seq_nrs: Sequence[int | None], backward: bytes) -> list[int | None]: ...
def copy_forward_origins(
    nodes: Iterable[Node],
) -> list[tuple[dict[str, Any], dict[str, Any]]]: ...
def read_nodes(
    node_type: type, leaves: dict[Node, int], first_row_value: int, rows: list[Node]
) -> tuple[list[int], list[int], list[int], list[int]]:
    """Flatten FX nodes into `(calls, examples, offsets, operands)`.

    Rows get the same call number when they differ only in their operands, and `examples` has the
    first row of each call. Numbers, strings and containers compare by type and value, and all
    else by identity. A node may be in `rows` twice: readers see the latest.
    """

@final
class Table:
    """A dataflow graph. Values are numbered with the leaves first, then one for each row.

    Row `i` reads `operands[offsets[i]:offsets[i + 1]]`. A malformed table raises `ValueError`.
    """

    def __new__(
        cls,
        leaves: int,
        labels: Sequence[int],
        offsets: Sequence[int],
        operands: Sequence[int],
        results: Sequence[int],
    ) -> Table: ...
    def first_reads(self) -> list[int]:
        """Find for each value the first row that reads it, or the number of rows."""

    def read_until(self) -> list[int]:
        """Find for each value one past the last row that reads it, or 0."""

    def find_repeats(
        self,
        kinds: Sequence[int],
        tints: Sequence[int],
        pinned: Sequence[int],
        together: Sequence[tuple[int, int]],
    ) -> list[tuple[int, int]]:
        """Find the start and end of each run of rows that hashes like another and can be cut out.

        `kinds` says for each label whether it is pointwise (0), a view (1), a reduction (2), a
        library call (3) or a call of a subgraph (4). Leaves with different `tints` hash
        differently.

        No cut parts a `pinned` value from a row that reads it, or the two rows of a pair in
        `together`.
        """

    def piece(self, start: int, end: int) -> tuple[list[int], list[int], list[int], bytes]:
        """Describe these rows as `(inputs, feeds, results, wiring)`.

        `inputs` are the values read from outside, in order of first use. `feeds` are the rows that
        later rows read and `results` those that the graph returns, both counted from `start`.
        Pieces with equal labels and equal `wiring` are the same function of their inputs.
        """

@final
class EditTracker:
    def __new__(cls) -> EditTracker: ...
    def scan(self, nodes: Iterable[Node]) -> list[list[Node]]: ...
    def position(self, node: Node) -> int: ...
    def accept(self, node: Node) -> None: ...

@final
class Wiring:
    """Which rows of a lazy trace read which. A row that does not exist raises `ValueError`."""

    def __new__(cls) -> Wiring: ...
    def push(self, label: int, operands: Sequence[int]) -> int:
        """Add a row with a 64-bit label, and return its number."""

    def operands(self, row: int) -> list[int]: ...
    def needed(self, results: Sequence[int]) -> tuple[list[int], int]:
        """Find the rows that `results` need, and a 128-bit hash of their labels and wiring."""
