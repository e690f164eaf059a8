"""Writes a program as text for people. Nothing runs it or reads it back."""

from collections.abc import Iterable, Mapping

import torch

from .actions import (
    Action,
    Argument,
    Assign,
    Conform,
    Drop,
    Handover,
    Invoke,
    NewTensor,
    RequireMemory,
    RunKernel,
    Strided,
)
from .expressions import Apply, Variable
from .program import Program


def format_program(program: Program) -> str:
    lines = [f"inputs({', '.join(program.inputs)})", *map(_action, program.actions)]
    return "\n".join([*lines, f"outputs({_listed(program.outputs)})", ""])


def _action(action: Action) -> str:
    match action:
        case Assign(name, value):
            return f"{name} = {value}"
        case NewTensor(name, dtype, device, sizes, strides):
            return f"{name} = allocate({_listed([dtype, device, [*sizes], [*strides]])})"
        case Handover(name, old, layout):
            return f"{name} = reuse({_listed([Variable(old), *map(list, layout or ())])})"
        case RunKernel(kernel, tensors, numbers):
            return f"{kernel}({_listed([*map(Variable, tensors), *numbers])})"
        case Invoke(function, args, kwargs, results):
            named = [f"{name}={_argument(value)}" for name, value in kwargs.items()]
            call = f"{function}({', '.join([*map(_argument, args), *named])})"
            return f"{_pattern(results)} = {call}" if results else call
        case Conform(name, dtype, sizes, strides):
            return f"conform({name}, {_listed([dtype, [*sizes], [*strides]])})"
        case RequireMemory(names):
            return f"require_memory({', '.join(names)})"
        case Drop(names):
            return f"release({', '.join(names)})"


def _pattern(results: object) -> str:
    if isinstance(results, tuple):
        return f"({', '.join(map(_pattern, results))})"
    return str(results or "_")


def _listed(values: Iterable[Argument]) -> str:
    return ", ".join(map(_argument, values))


def _argument(value: Argument) -> str:
    match value:
        case Strided(tensor, sizes, strides, offset):
            return f"view({tensor}, {_listed([[*sizes], [*strides], offset])})"
        case list() | tuple():
            return f"[{_listed(value)}]"
        case Mapping():
            return f"{{{', '.join(f'{_argument(k)}: {_argument(v)}' for k, v in value.items())}}}"
        case Variable() | Apply() | torch.device():
            return str(value)
    return repr(value)
