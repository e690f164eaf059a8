"""What a saved file says about its model, beside programs and the bytes of weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..runtime.expressions import Expression

# The name of the blob that holds a `Contents`.
CONTENTS = "model"


@dataclass(frozen=True, slots=True)
class Varying:
    """A size or an integer argument that is `scale` times a named size, plus `offset`."""

    name: str
    scale: int = 1
    offset: int = 0

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.scale * sizes[self.name] + self.offset

    def __str__(self) -> str:
        scaled = self.name if self.scale == 1 else f"{self.scale}*{self.name}"
        return f"{scaled}{self.offset:+}" if self.offset else scaled


@dataclass(frozen=True, slots=True)
class SizeRange:
    """The values that a named size may take. Both ends count."""

    name: str
    low: int
    high: int | None

    def __contains__(self, value: int) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"


@dataclass(frozen=True, slots=True)
class TensorInput:
    dtype: torch.dtype
    device_type: str
    sizes: tuple[int | Varying, ...]
    order: tuple[int, ...]  # Its dims in memory, from the outermost in. It has no gaps.

    def __str__(self) -> str:
        return describe_tensor(self.dtype, self.sizes, self.device_type)

    def strides_for(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        strides, step = [0] * len(sizes), 1
        for dim in reversed(self.order):
            strides[dim] = step
            step *= sizes[dim] or 1
        return tuple(strides)


@dataclass(frozen=True, slots=True)
class Interface:
    """How the model is called."""

    positional: tuple[str, ...]  # The name of the argument at each position.
    # Tuples, lists and dicts, down to a `TensorInput`, a `Varying` or a constant. The tensors, in
    # this order, are a program's first inputs. The named sizes follow.
    arguments: Mapping[str, object]
    defaults: Mapping[str, object]  # Those that are constants.
    ranges: tuple[SizeRange, ...]


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """A tensor whose memory is in the file."""

    blob: str
    dtype: torch.dtype
    device_type: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # In elements.


@dataclass(frozen=True, slots=True)
class DerivedWeight:
    """A tensor that is laid out anew when it is loaded, from an earlier one in the table."""

    packing: str  # In `PACKINGS`.
    source: int
    settings: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class WeightNumber:
    """Among a program's constants: a tensor in the table of weights."""

    number: int


@dataclass(frozen=True, slots=True)
class Case:
    """The program for the named sizes that meet some conditions."""

    conditions: tuple[Expression, ...]
    program: str  # The name of its blob.
    written: tuple[int, ...]  # The tensor inputs that it updates.


@dataclass(frozen=True, slots=True)
class Build:
    """The model's code for one kind of machine."""

    instruction_set: str
    gpu_capability: int | None
    cases: tuple[Case, ...]  # The first whose conditions hold runs.


@dataclass(frozen=True, slots=True)
class Contents:
    versions: Mapping[str, str]  # Of what wrote it. For people.
    interface: Interface
    results: Mapping[str, str]  # The type of each, by its place. For people.
    weights: tuple[StoredWeight | DerivedWeight, ...]
    builds: tuple[Build, ...]
    has_state: bool  # Whether a call updates weights, so that calls take turns.
    reads_key_order: bool  # Whether the order of a dict among the arguments matters.


def describe_tensor(dtype: torch.dtype, sizes: tuple[object, ...], device_type: str) -> str:
    place = "" if device_type == "cpu" else f" on {device_type}"
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]{place}"
