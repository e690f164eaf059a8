"""A whole compiled call as data: which block runs when, and on what."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .expressions import Expression
from .replay import Capture


@dataclass(frozen=True, slots=True)
class Given:
    """Stands for an argument of the call or, past the last of those, for a held tensor."""

    position: int


@dataclass(frozen=True, slots=True)
class Made:
    """Stands for a result of an earlier use."""

    number: int


@dataclass(frozen=True, slots=True, eq=False)
class Fixed:
    """Stands for a constant."""

    value: object


@dataclass(frozen=True, slots=True)
class Sizes:
    """Stands for a tuple of sizes, or a `torch.Size`."""

    items: tuple["Expression | Sizes", ...]
    kind: type = tuple


# The variables of an expression are the call's `symbols`.
Operand = Given | Made | Fixed | Sizes | Expression


class SizeSource(NamedTuple):
    """Says where a symbol's value is: in an argument, or in what `query` reads from it."""

    position: int
    query: Literal["size", "stride", "storage_offset"] | None = None
    dim: int | None = None


class Hop(NamedTuple):
    """Leads from an object to a part of it. The key of a field is its descriptor."""

    kind: Literal["attribute", "item", "field"]
    key: Any


class Held(NamedTuple):
    """Leads from a layer, which is an argument of the call, to one of its tensors."""

    layer: int
    path: tuple[Hop, ...]


class Use(NamedTuple):
    """Calls one block."""

    block: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Made, ...]
    # The strides that later blocks were compiled for. None asks for a DTensor's contiguous shard.
    strides: tuple[tuple[Made, Sizes | None], ...] = ()


class LinkedCall(NamedTuple):
    argument_count: int
    held: tuple[Held, ...]
    symbols: Mapping[str, SizeSource]
    uses: tuple[Use, ...]
    results: tuple[Operand, ...]
    # The arguments that are zeros without memory, and get some first.
    unallocated: frozenset[int] = frozenset()
    # With this, the call is one CUDA graph, and if it `trains`, its backward is another.
    capture: Capture | None = None
    trains: bool = False


def follow(owner: Any, path: tuple[Hop, ...]) -> Any:
    """Get the part of an object that a path leads to."""
    for kind, key in path:
        if kind == "item":
            owner = owner[key]
        else:
            owner = getattr(owner, key) if kind == "attribute" else key.__get__(owner)
    return owner
