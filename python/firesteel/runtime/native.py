"""Hands a program to the runner in Rust, as the tuples that `rust/src/launch/reader.rs` reads.

The runner itself computes with integers, places buffers and launches CPU kernels and enters blocks.
All else is described to it as calls of Python functions.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple

import torch

from .._compat.gpu.cuda import empty_strided_cuda
from .._compat.native import direct_data_pointers
from .._compat.runtime import bare_function, empty_strided_cpu, reinterpret
from .._core.launch import Launch, MemoryCheck, Runner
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
    Results,
    RunKernel,
    Strided,
)
from .arenas import kept_arenas
from .checks import require_order
from .expressions import FUNCTIONS, Apply, Expression, Variable, apply
from .program import Program
from .tensors import HUGE_PAGE, conform, empty_bytes, empty_huge, require_memory, with_strides

# In bytes: the largest buffer in an arena, and the most that is allocated ahead of its kernel.
# It bounds what running kernels together adds to the peak, which matters most in training.
SLACK = 2 * HUGE_PAGE
TRAINING_SLACK = 1 << 15
# A frozen model trades memory for time. The system zeroes the pages of each large tensor.
_FROZEN_ARENA = 1 << 40

_INTEGRAL = frozenset(
    ("add", "sub", "mul", "floordiv", "mod", "min", "max", "size", "stride", "storage_offset")
)
# torch's own Python bindings parse their arguments in a third of the time that `torch.ops` takes.
_BINDINGS = {
    id(getattr(torch.ops.aten, name).out): getattr(torch, name)
    for name in ("mm", "addmm", "bmm", "baddbmm")
}

_STRIDES = operator.methodcaller("stride")

Described = tuple[object, ...]


class Aside(NamedTuple):
    """Marks a function that looks at nothing that a kernel writes, and so waits for none."""

    function: Callable[..., object]


def runner_for(program: Program, constants: dict[str, object], is_frozen: bool) -> Runner:
    """Builds the runner of a program whose constants are loaded."""
    marks = {step.action: number for number, step in enumerate(program.steps)}
    pairs = enumerate(zip_longest(program.actions, program.actions[1:]))
    steps = [
        _step(action, following, constants, marks.get(at)) for at, (action, following) in pairs
    ]
    slack = SLACK if program.role == "inference" else TRAINING_SLACK
    outputs, direct = _argument(program.outputs), direct_data_pointers()
    largest, arena = (_FROZEN_ARENA, kept_arenas().lend) if is_frozen else (slack, empty_bytes)
    return Runner(program.inputs, steps, outputs, constants, (slack, largest), arena, direct)


def _step(
    action: Action, following: Action | None, constants: Mapping[str, object], mark: int | None
) -> Described:
    match action:
        case RunKernel(kernel, tensors, numbers):
            if isinstance(launch := constants[kernel], Launch):
                return "launch", launch, tensors, [*map(_integer, numbers)], mark
            return "call", None, _result(launch, *map(Variable, tensors), *numbers), mark
        case Invoke(function, args, kwargs, results):
            known = constants.get(function.name)
            if isinstance(known, Runner) and len(args) == 1 and isinstance(args[0], list):
                dead = following.names if isinstance(following, Drop) else ()
                return "enter", results, known, _arguments(args[0]), dead
            if isinstance(known, Aside):
                return "check", results, _result(known.function, *args), mark
            if known is require_order:
                return "check", results, _result(known, *args), mark
            if known is with_strides and len(args) == 2 and results == str(args[0]):
                return _mending_strides(results, *args)
            keywords = _argument(kwargs) if kwargs else None
            callee = _argument(function) if known is None else ("constant", _quickest(known))
            return "call", results, ("result", callee, _argument(args), keywords), mark
        case NewTensor():
            size = _integer(_bytes_of(action)) if action.device.type == "cpu" else None
            return "allocate", action.name, size, _allocation(action)
        case Handover(name, old, layout):
            return "reuse", name, old, layout and _argument(Strided(name, *layout, 0))
        case Drop(names):
            return "release", names
        case Assign(name, value):
            if _is_integral(value):
                return "let", name, _integer(value)
            return "call", name, _argument(value), None
        case Conform(name, dtype, sizes, strides, source):
            conformed = _result(conform, Variable(name), sizes, strides, dtype, source)
            return "check", name, conformed, None
        case RequireMemory(names):
            if isinstance(require_memory, MemoryCheck):
                return "check", None, ("memory", require_memory, names), None
            return "check", None, _result(require_memory, *map(Variable, names)), None


def _mending_strides(name: Results, tensor: Argument, strides: Argument) -> Described:
    compared = "tuple", [_result(_STRIDES, tensor), _argument(strides)]
    has_them = "result", ("constant", operator.eq), compared, None
    return "mend", name, _result(with_strides, tensor, strides), has_them


def _quickest(function: object) -> object:
    return _BINDINGS.get(id(function)) or bare_function(function)


def _allocation(new: NewTensor) -> Described:
    layout = new.sizes, new.strides
    if new.device.type == "cpu":
        return _result(empty_huge if new.is_huge else empty_strided_cpu, *layout, new.dtype)
    if new.device.type == "cuda":
        return _result(empty_strided_cuda, *layout, new.dtype, new.device.index)
    kind = _argument({"dtype": new.dtype, "device": new.device})
    return "result", _argument(torch.empty_strided), _argument(layout), kind


def _bytes_of(new: NewTensor) -> Expression:
    """Counts from its first element to its last. For an empty tensor it may count too many."""
    fixed, varying = 1, []
    for size, stride in zip(new.sizes, new.strides):
        if isinstance(size, int) and isinstance(stride, int):
            fixed += (size - 1) * stride
        else:
            varying.append(apply("mul", apply("sub", size, 1), stride))
    if varying:
        return apply("mul", apply("max", apply("add", fixed, *varying), 0), new.dtype.itemsize)
    return max(fixed, 0) * new.dtype.itemsize


def _result(function: object, *args: Argument) -> Described:
    return "result", ("constant", function), _argument(args), None


def _argument(value: Argument) -> Described:
    if type(value) is Variable:
        return "variable", value.name
    match value:
        case Apply(function, operands):
            if _is_integral(value):
                return "integer", _integer(value)
            return _result(FUNCTIONS[function], *operands)
        case Strided(tensor, sizes, strides, offset):
            return _result(reinterpret, Variable(tensor), sizes, strides, offset)
        case tuple():
            items = _arguments(value)
            is_fixed = all(item[0] == "constant" for item in items)
            return ("constant", value) if is_fixed else ("tuple", items)
        case list():
            return "list", _arguments(value)
        case dict():
            return "dict", _arguments(value), _arguments(value.values())
    return "constant", value


def _arguments(values: Iterable[Argument]) -> list[Described]:
    return [_argument(value) for value in values]


def _is_integral(value: Expression) -> bool:
    if isinstance(value, Apply):
        return value.function in _INTEGRAL and all(map(_is_integral, value.operands))
    return isinstance(value, Variable) or (type(value) is int and abs(value) < 1 << 63)


def _integer(value: Expression) -> object:
    if isinstance(value, Apply):
        return value.function, *map(_integer, value.operands)
    return value.name if isinstance(value, Variable) else value
