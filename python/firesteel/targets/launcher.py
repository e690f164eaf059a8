"""Writes the program that runs a plan."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from .._compat.ops.operators import operator_path
from .._core.index import Expr, symbols
from ..ir.expressions import from_index
from ..ir.kernel import Index, Kernel
from ..ir.layout import is_dense
from ..ir.plan import (
    Allocate,
    Buffer,
    Call,
    Let,
    Plan,
    Ref,
    Release,
    View,
    leaves,
    names_in,
    reads,
    writes,
)
from ..ir.target import Launch
from ..runtime.actions import (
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
    Sizes,
    Strided,
)
from ..runtime.cpu import CpuKernel
from ..runtime.expressions import Variable
from ..runtime.program import CompiledKernel, OperatorName, Program, RoutineName, Step
from ..runtime.routines import routine_name
from ..runtime.tensors import HUGE_PAGE
from .capture import written_inputs
from .layouts import Shape, shape_of, tensor_shapes
from .memory_checks import memory_checks

_LITERALS = (type(None), bool, int, float, complex, str)
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def write_program(plan: Plan, launches: Mapping[int, Launch], trust_inputs: bool) -> Program:
    """Turns a scheduled plan into a program. `launches` has each kernel, by its position."""
    writer = _Writer(plan, {**launches, **_native_calls(plan)}, trust_inputs)
    checks = memory_checks(plan)
    for position in range(len(plan.steps)):
        if position in checks:
            writer.actions.append(RequireMemory(tuple(checks[position])))
        writer.step(position)
    outputs = tuple(writer.argument(output, exact_layout=True) for output in plan.outputs)

    calls = [step for step in plan.steps if isinstance(step, Call)]
    nested = [value for value in writer.constants.values() if isinstance(value, Program)]
    fallback_ops = Counter(call.op for call in calls if call.kind == "fallback")
    library_ops = Counter(call.op for call in calls if call.kind == "library")
    for program in nested:
        fallback_ops.update(program.fallback_ops)
        library_ops.update(program.library_ops)
    kernel_count = len({launch.name for launch in launches.values()})
    return Program(
        plan.inputs,
        tuple(writer.actions),
        outputs,
        writer.constants,
        kernel_count + sum(program.kernel_count for program in nested),
        dict(fallback_ops),
        dict(library_ops),
        written_inputs(plan),
        _unused_inputs(plan),
        steps=tuple(writer.steps),
    )


def _unused_inputs(plan: Plan) -> frozenset[int]:
    used = names_in(plan.outputs)
    for step in plan.steps:
        used |= {step.reuses or ""} if isinstance(step, Allocate) else reads(step) | writes(step)
    return frozenset(at for at, name in enumerate(plan.inputs) if name not in used)


def _native_calls(plan: Plan) -> dict[int, Launch]:
    """Finds the calls that are launches of CPU kernels: they take whole buffers, then integers."""
    found = {}
    names: dict[int, str] = {}
    for position, call in enumerate(plan.steps):
        if isinstance(call, Call) and isinstance(kernel := call.target, CpuKernel):
            views, numbers = call.args[: kernel.arity[0]], call.args[kernel.arity[0] :]
            if all(isinstance(x, View) and x.offset == 0 for x in views) and all(
                isinstance(x, int | Expr) for x in numbers
            ):
                name = names.setdefault(id(kernel), f"{_label(call.op)}_kernel_{len(names)}")
                found[position] = Launch(name, kernel, [x.buffer for x in views], numbers, True)
    return found


class _Writer:
    def __init__(self, plan: Plan, launches: Mapping[int, Launch], trust_inputs: bool) -> None:
        self.plan, self.launches = plan, launches
        self.actions: list[Action] = []
        self.steps: list[Step] = []
        self.constants = dict(plan.constants)
        self._shapes = tensor_shapes(plan, launches)
        self._constant_names: dict[int, str] = {}
        # The buffers whose layout is yet to be checked, and where each came from.
        self._unchecked = {} if trust_inputs else dict.fromkeys(plan.inputs, "its caller")

    def step(self, position: int) -> None:
        match step := self.plan.steps[position]:
            case _ if position in self.launches:
                self.actions.append(self.launch(self.launches[position]))
                self._note(position)
            case Call():
                self.actions.append(self.call(step))
                self._note(position)
            case Let():
                self.actions.append(Assign(step.name, step.value))
            case Allocate():
                self.actions.append(self.allocate(step))
            case Release():
                self.actions.append(Drop(step.names))

    def _note(self, position: int) -> None:
        """Tells watchers that the last action runs this step."""
        step, last = self.plan.steps[position], len(self.actions) - 1
        if isinstance(step, Kernel):
            self.steps.append(Step(self.launches[position].name, last, position, step.origins))
        elif isinstance(step, Call) and (step.kind != "glue" or position in self.launches):
            self.steps.append(Step(step.op, last, position, step.origins))

    def launch(self, launch: Launch) -> RunKernel:
        self.constants[launch.name] = launch.kernel
        numbers = [Variable(x) if isinstance(x, str) else from_index(x) for x in launch.numbers]
        return RunKernel(launch.name, tuple(map(self._checked, launch.buffers)), tuple(numbers))

    def call(self, call: Call) -> Invoke:
        # A kernel gets bare pointers, so the strides have to be the traced ones.
        exact = isinstance(call.target, CompiledKernel)
        args = tuple(self.argument(arg, exact) for arg in call.args)
        kwargs = {name: self.argument(value) for name, value in call.kwargs.items()}
        self._unchecked.update(dict.fromkeys(leaves(call.results), call.op))
        target = call.target
        function = Variable(target.name) if isinstance(target, Ref) else self._constant(target)
        return Invoke(function, args, kwargs, call.results)

    def allocate(self, step: Allocate) -> NewTensor | Handover:
        buffer, shape = self.plan.buffers[step.buffer], self._shape(step.buffer)
        if step.reuses is not None:
            is_same = self._shape(step.reuses) == shape
            layout = None if is_same else _layout(shape)
            return Handover(buffer.name, self._checked(step.reuses), layout)
        is_huge = buffer.device.type == "cpu" and _fills_huge_pages(self.plan, buffer)
        return NewTensor(buffer.name, buffer.dtype, buffer.device, *_layout(shape), is_huge)

    def argument(self, value: object, exact_layout: bool = False) -> Argument:
        match value:
            case View():
                if value.offset == 0 and shape_of(value) == self._shape(value.buffer):
                    return Variable(self._checked(value.buffer) if exact_layout else value.buffer)
                name, offset = self._checked(value.buffer), from_index(value.offset)
                return Strided(name, *_layout(shape_of(value)), offset)
            case Ref():
                return Variable(value.name)
            case list() | tuple():
                items = [self.argument(item, exact_layout) for item in value]
                return items if isinstance(value, list) else tuple(items)
            case dict():
                return {self.argument(k): self.argument(v, exact_layout) for k, v in value.items()}
            case Expr():
                return from_index(value)
        is_literal = type(value) in _LITERALS or isinstance(value, _TORCH_LITERALS)
        return value if is_literal else self._constant(value)

    def _shape(self, name: str) -> Shape:
        return self._shapes.get(name) or shape_of(self.plan.buffers[name])

    def _constant(self, value: object) -> Variable:
        if id(value) not in self._constant_names:
            path, routine = operator_path(value), routine_name(value)
            label = _label(routine or "_".join(path or ["value"]))
            name = self._constant_names[id(value)] = f"{label}_{len(self._constant_names)}"
            by_name = OperatorName(path) if path else routine and RoutineName(routine)
            self.constants[name] = by_name or value
        return Variable(self._constant_names[id(value)])

    def _checked(self, name: str) -> str:
        """Makes certain that a buffer has the layout that the plan assumes."""
        if source := self._unchecked.pop(name, None):
            buffer = self.plan.buffers[name]
            self.actions.append(Conform(name, buffer.dtype, *_layout(shape_of(buffer)), source))
        return name


def _layout(shape: Shape) -> tuple[Sizes, Sizes]:
    return _expressions(shape.sizes), _expressions(shape.strides)


def _expressions(indices: Sequence[Index]) -> Sizes:
    return tuple(map(from_index, indices))


def _fills_huge_pages(plan: Plan, buffer: Buffer) -> bool:
    count = buffer.view().numel
    return (
        (isinstance(count, int) or all(size.name in plan.hints for size in symbols(count)))
        and plan.hint(count) * buffer.dtype.itemsize >= 2 * HUGE_PAGE
        and is_dense(buffer.sizes, buffer.strides)
    )


def _label(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in text)
