"""A compiled graph as picklable data."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .actions import Action, Argument
from .prologue import Recipe
from .replay import Capture
from .routines import ROUTINES


class Loadable(ABC):
    """Picklable data that stands for something that is not: machine code, or an operator."""

    @abstractmethod
    def load(self) -> object: ...


class CompiledKernel(Loadable):
    """Loads as a function of the kernel's tensors, then its integers, then its floats."""

    @abstractmethod
    def load(self) -> Callable[..., None]: ...


@dataclass(frozen=True)
class OperatorName(Loadable):
    path: tuple[str, ...]  # Below `torch.ops`.

    def load(self) -> object:
        return functools.reduce(getattr, self.path, torch.ops)


@dataclass(frozen=True)
class RoutineName(Loadable):
    name: str  # In `ROUTINES`.

    def load(self) -> object:
        return ROUTINES[self.name]


class Step(NamedTuple):
    """A launch of a kernel, or a call of an op's own kernel."""

    name: str
    action: int  # Among the program's.
    position: int  # Among the steps of the plan.
    nodes: tuple[str, ...]  # The ATen nodes that it computes.


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    actions: tuple[Action, ...]
    outputs: tuple[Argument, ...]
    # The other variables that it starts with: kernels, functions, tensors and nested programs.
    constants: Mapping[str, object]
    kernel_count: int = 0
    fallback_ops: Mapping[str, int] = field(default_factory=dict)
    library_ops: Mapping[str, int] = field(default_factory=dict)
    # Positions of the inputs that it writes to, and of those that it never looks at.
    written: frozenset[int] = frozenset()
    unused: frozenset[int] = frozenset()
    capture: Capture | None = None  # In the modes that use CUDA graphs, for a program on a GPU.
    # With frozen weights: the recipes whose results it takes after its other inputs.
    prologue: tuple[Recipe, ...] = ()
    # The rest is for watchers. It holds no source line: those belong to a block's instances.
    role: str = "inference"
    steps: tuple[Step, ...] = ()
    # Of each node of a step: its op, and the number of the block's operation that caused it.
    nodes: Mapping[str, tuple[str, int | None]] = field(default_factory=dict)
    is_always_watched: bool = False  # Otherwise, only while the profiler is on.
