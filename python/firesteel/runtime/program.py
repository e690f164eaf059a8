"""A compiled graph as picklable data, and the step from that data to a callable."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._compat.runtime import is_profiling, profiler_range
from .tensors import LAUNCHER_NAMES

Boxed = Callable[[list[Any]], Sequence[Any]]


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


@dataclass(frozen=True)
class Program(Loadable):
    source: str  # Python that defines `run(args)`.
    constants: Mapping[str, object]  # The globals of `source`, its kernels among them.
    kernel_count: int = 0
    fallback_ops: Mapping[str, int] = field(default_factory=dict)
    library_ops: Mapping[str, int] = field(default_factory=dict)

    def load(self) -> Boxed:
        return load(self)


def load(program: Program) -> Boxed:
    """The program as a function that takes one list, and empties it so that inputs die early."""
    code = compile(program.source, "<firesteel launcher>", "exec")
    names: dict[str, Any] = dict(LAUNCHER_NAMES)
    for name, value in program.constants.items():
        names[name] = value.load() if isinstance(value, Loadable) else value
    kernels = [name for name, c in program.constants.items() if isinstance(c, CompiledKernel)]

    def define(scope: dict[str, Any]) -> Boxed:
        exec(code, scope)
        # Left among its own globals, the function would keep its constants alive in a cycle.
        return scope.pop("run")

    plain = define(names)
    profiled = define(names | {name: _in_profile(name, names[name]) for name in kernels})

    def call(args: list[Any]) -> Sequence[Any]:
        return profiled(args) if is_profiling() else plain(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _in_profile(name: str, launch: Callable[..., None]) -> Callable[..., None]:
    def recorded(*args: Any) -> None:
        with profiler_range(name):
            launch(*args)

    return recorded
