"""What a program is made of. Each action reads and defines variables, by name."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .expressions import Expression, Variable

Sizes = tuple[Expression, ...]
# The names that a call's result is unpacked into; None ignores a part.
Results = str | None | tuple["Results", ...]
# An expression, a `Strided` or a constant, or lists, tuples and dicts of them.
Argument = object


@dataclass(frozen=True, slots=True)
class Strided:
    """Stands for a tensor's memory, seen with another layout."""

    tensor: str
    sizes: Sizes
    strides: Sizes
    offset: Expression  # In elements, from the tensor's data pointer.


@dataclass(frozen=True, slots=True)
class Assign:
    """Names the value of an expression."""

    name: str
    value: Expression


@dataclass(frozen=True, slots=True)
class NewTensor:
    """Allocates a buffer. One that only CPU kernels see may get a place in an arena instead."""

    name: str
    dtype: torch.dtype
    device: torch.device
    sizes: Sizes
    strides: Sizes
    is_huge: bool = False  # Worth huge pages.


@dataclass(frozen=True, slots=True)
class Handover:
    """Gives a dead buffer's memory to a new one."""

    name: str
    old: str
    layout: tuple[Sizes, Sizes] | None = None  # Sizes and strides, unless it keeps the old ones.


@dataclass(frozen=True, slots=True)
class RunKernel:
    """Launches one of the program's constants."""

    kernel: str
    tensors: tuple[str, ...]
    numbers: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Invoke:
    """Calls a function: an operator, a routine or another program."""

    function: Variable
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument]
    results: Results


@dataclass(frozen=True, slots=True)
class Conform:
    """Checks a tensor's type and sizes, and copies it if it has other strides."""

    name: str
    dtype: torch.dtype
    sizes: Sizes
    strides: Sizes
    source: str  # Where it came from, for the error.


@dataclass(frozen=True, slots=True)
class RequireMemory:
    """Raises if one of these tensors reaches beyond its storage."""

    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Drop:
    """Forgets variables, which frees their memory."""

    names: tuple[str, ...]


Action = Assign | NewTensor | Handover | RunKernel | Invoke | Conform | RequireMemory | Drop
