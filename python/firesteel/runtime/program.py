"""A compiled graph as picklable data."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .prologue import Recipe
from .replay import Capture


class Loadable(ABC):
    """Picklable data that stands for something that is not: machine code, or an operator."""

    @abstractmethod
    def load(self) -> Any: ...


class CompiledKernel(Loadable):
    """Loads as a function of the kernel's tensors, then its integers, then its floats."""


@dataclass(frozen=True)
class OperatorName(Loadable):
    path: tuple[str, ...]  # Below `torch.ops`.

    def load(self) -> Any:
        return functools.reduce(getattr, self.path, torch.ops)


# A kernel's argument: the number of one of its sequence's, or None, and a constant to add. The
# arena's address comes after the sequence's arguments.
Word = tuple[int | None, int]


class KernelSequence(NamedTuple):
    """CPU kernels that one call launches."""

    arity: tuple[int, int, int]  # How many tensors, integers and floats it takes.
    kernels: tuple[tuple[str, tuple[Word, ...]], ...]  # Each is named among a program's constants.
    arena_bytes: int


class Step(NamedTuple):
    """A launch of a kernel, or a call of an op's own kernel."""

    name: str
    line: int  # Of the launcher, counted from 0. The kernels of a sequence share one.
    position: int  # Among the steps of the plan.
    nodes: tuple[str, ...]  # The ATen nodes that it computes.


@dataclass(frozen=True)
class Program:
    source: str  # Python that defines `run(args)`.
    constants: Mapping[str, object]  # The globals of `source`, its kernels among them.
    kernel_count: int = 0
    fallback_ops: Mapping[str, int] = field(default_factory=dict)
    library_ops: Mapping[str, int] = field(default_factory=dict)
    sequences: Mapping[str, KernelSequence] = field(default_factory=dict)  # More globals.
    capture: Capture | None = None  # In the modes that use CUDA graphs, for a program on a GPU.
    # With frozen weights: the recipes whose results it takes after its other inputs.
    prologue: tuple[Recipe, ...] = ()
    # The rest is for watchers. It holds no source line: those belong to a block's instances.
    role: str = "inference"
    steps: tuple[Step, ...] = ()
    # Of each node of a step: its op, and the number of the block's operation that caused it.
    nodes: Mapping[str, tuple[str, int | None]] = field(default_factory=dict)
    is_always_watched: bool = False  # Otherwise, only while the profiler is on.
