"""Writes the Python function that runs a plan."""

import keyword
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._compat.ops.operators import operator_name, operator_path
from .._core.index import Expr, symbols
from ..ir.kernel import Kernel
from ..ir.layout import is_dense
from ..ir.plan import Allocate, Buffer, Call, Let, Plan, Ref, Release, Results, View, leaves
from ..ir.target import Launch
from ..runtime.cpu import CpuKernel
from ..runtime.program import CompiledKernel, KernelSequence, OperatorName, Program, Step
from ..runtime.tensors import HUGE_PAGE
from .layouts import Shape, shape_of, tensor_shapes
from .memory_checks import memory_checks
from .sequences import find_sequences, pack

# torch's own Python bindings parse their arguments in a third of the time that `torch.ops` takes.
_BINDINGS = {f"aten.{op}.out": f"torch.{op}" for op in ("mm", "addmm", "bmm", "baddbmm")}


def write_program(plan: Plan, launches: Mapping[int, Launch], trust_inputs: bool) -> Program:
    """`launches` has an entry for each kernel, by its position among the steps."""
    writer = _Writer(plan, {**launches, **_native_calls(plan)}, trust_inputs)
    sequences = {span.start: span for span in find_sequences(plan, writer.launches)}
    checks, position = memory_checks(plan), 0
    while position < len(plan.steps):
        if position in checks:
            writer.lines.append(f"require_memory({', '.join(checks[position])})")
        if span := sequences.get(position):
            writer.sequence(span)
            position = span.stop
        else:
            writer.step(position)
            position += 1
    writer.lines.append(f"return {writer.argument(plan.outputs, exact_layout=True)}")

    calls = [step for step in plan.steps if isinstance(step, Call)]
    nested = [value for value in writer.constants.values() if isinstance(value, Program)]
    fallback_ops = Counter(call.op for call in calls if call.kind == "fallback")
    library_ops = Counter(call.op for call in calls if call.kind == "library")
    for program in nested:
        fallback_ops.update(program.fallback_ops)
        library_ops.update(program.library_ops)
    kernel_count = len({launch.name for launch in launches.values()})
    return Program(
        "def run(args):\n" + "".join(f"    {line}\n" for line in writer.lines),
        writer.constants,
        kernel_count + sum(program.kernel_count for program in nested),
        dict(fallback_ops),
        dict(library_ops),
        sequences=writer.sequences,
        steps=tuple(writer.steps),
    )


def _native_calls(plan: Plan) -> dict[int, Launch]:
    """The calls that are launches of CPU kernels: they take whole buffers, then integers."""
    found = {}
    names: dict[int, str] = {}
    for position, call in enumerate(plan.steps):
        if isinstance(call, Call) and isinstance(kernel := call.target, CpuKernel):
            views, numbers = call.args[: kernel.arity[0]], call.args[kernel.arity[0] :]
            if all(isinstance(x, View) and x.offset == 0 for x in views) and all(
                isinstance(x, int | Expr) for x in numbers
            ):
                name = names.setdefault(id(kernel), f"{_label(call.op)}_kernel_{len(names)}")
                found[position] = Launch(name, kernel, [x.buffer for x in views], numbers)
    return found


class _Writer:
    def __init__(self, plan: Plan, launches: Mapping[int, Launch], trust_inputs: bool) -> None:
        self.plan, self.launches = plan, launches
        self.steps: list[Step] = []
        self.sequences: dict[str, KernelSequence] = {}
        self._shapes = tensor_shapes(plan, launches)
        self.constants = dict(plan.constants)
        self.lines = [f"{_tuple(plan.inputs)} = args", "args.clear()"]
        self._constant_names: dict[int, str] = {}
        # The buffers whose layout is yet to be checked, and where each came from.
        self._unchecked = {} if trust_inputs else dict.fromkeys(plan.inputs, "its caller")

    def step(self, position: int) -> None:
        match step := self.plan.steps[position]:
            case _ if position in self.launches:
                self.launch(self.launches[position])
                self._note(position)
            case Call():
                self.call(step)
                self._note(position)
            case Let():
                self.lines.append(f"{step.name} = {step.value}")
            case Allocate():
                self.allocate(step)
            case Release():
                self.lines.append(f"del {', '.join(step.names)}")

    def sequence(self, span: range) -> None:
        name = f"sequence_{len(self.sequences)}"
        launches = {at: self.launches[at] for at in span if at in self.launches}
        packed = pack(self.plan, span, list(launches.values()))
        self.sequences[name] = packed.sequence
        released = []
        for position in span:
            step = self.plan.steps[position]
            if isinstance(step, Release):
                released += [buffer for buffer in step.names if buffer not in packed.in_arena]
            elif launch := launches.get(position):
                self.constants[launch.name] = launch.kernel
                for buffer in launch.buffers:
                    self._checked(buffer)
            elif not (isinstance(step, Allocate) and step.buffer in packed.in_arena):
                self.step(position)
        kernels = ", ".join(launch.name for launch in launches.values())
        self.lines.append(f"{name}({', '.join(packed.arguments)})  # {kernels}")
        for position in launches:
            self._note(position)
        if released:
            self.lines.append(f"del {', '.join(released)}")

    def _note(self, position: int) -> None:
        """Tells watchers that the last line runs this step."""
        step = self.plan.steps[position]
        if isinstance(step, Kernel):
            name = self.launches[position].name
            self.steps.append(Step(name, len(self.lines), position, step.origins))
        elif isinstance(step, Call) and (step.kind != "glue" or position in self.launches):
            self.steps.append(Step(step.op, len(self.lines), position, step.origins))

    def launch(self, launch: Launch) -> None:
        self.constants[launch.name] = launch.kernel
        arguments = [*map(self._checked, launch.buffers), *map(str, launch.numbers)]
        self.lines.append(f"{launch.name}({', '.join(arguments)})")

    def call(self, call: Call) -> None:
        # A kernel gets bare pointers, so the strides have to be the traced ones.
        exact = isinstance(call.target, CompiledKernel)
        arguments = [self.argument(arg, exact) for arg in call.args]
        for name, value in call.kwargs.items():
            if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
                arguments.append(f"{name}={self.argument(value)}")
            else:
                arguments.append(f"**{{{name!r}: {self.argument(value)}}}")
        function = _BINDINGS.get(operator_name(call.target)) or self.argument(call.target)
        text = f"{function}({', '.join(arguments)})"
        self.lines.append(f"{_pattern(call.results)} = {text}" if call.results else text)
        self._unchecked.update(dict.fromkeys(leaves(call.results), call.op))

    def allocate(self, step: Allocate) -> None:
        buffer = self.plan.buffers[step.buffer]
        shape = self._shape(buffer.name)
        layout = f"{_tuple(shape.sizes)}, {_tuple(shape.strides)}"
        if step.reuses is not None:
            old = self.plan.buffers[step.reuses]
            text = self._checked(old.name)
            if self._shape(old.name) != shape:
                text = f"reinterpret({text}, {layout}, 0)"
            text += f"; del {old.name}"
        elif buffer.device.type == "cpu":
            empty = "empty_huge" if _fills_huge_pages(self.plan, buffer) else "empty_cpu"
            text = f"{empty}({layout}, {self.argument(buffer.dtype)})"
        elif buffer.device.type == "cuda":
            text = f"empty_cuda({layout}, {self.argument(buffer.dtype)}, {buffer.device.index})"
        else:
            kind = f"dtype={self.argument(buffer.dtype)}, device={self.argument(buffer.device)}"
            text = f"torch.empty_strided({layout}, {kind})"
        self.lines.append(f"{buffer.name} = {text}")

    def argument(self, value: Any, exact_layout: bool = False) -> str:
        if isinstance(value, View):
            if value.offset == 0 and shape_of(value) == self._shape(value.buffer):
                return self._checked(value.buffer) if exact_layout else value.buffer
            layout = f"{_tuple(value.sizes)}, {_tuple(value.strides)}, {value.offset}"
            return f"reinterpret({self._checked(value.buffer)}, {layout})"
        if isinstance(value, Ref):
            return value.name
        if isinstance(value, list | tuple):
            items = [self.argument(item, exact_layout) for item in value]
            return f"[{', '.join(items)}]" if isinstance(value, list) else _tuple(items)
        if isinstance(value, dict):
            pairs = [
                f"{self.argument(key)}: {self.argument(item, exact_layout)}"
                for key, item in value.items()
            ]
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, Expr):
            return str(value)
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if type(value) is float and math.isfinite(value):
            return repr(value)
        return self._constant(value)

    def _shape(self, name: str) -> Shape:
        return self._shapes.get(name) or shape_of(self.plan.buffers[name])

    def _constant(self, value: Any) -> str:
        if id(value) not in self._constant_names:
            path = operator_path(value)
            label = str(value) if isinstance(value, torch.dtype) else "_".join(path or ["value"])
            name = self._constant_names[id(value)] = f"{_label(label)}_{len(self._constant_names)}"
            self.constants[name] = OperatorName(path) if path else value
        return self._constant_names[id(value)]

    def _checked(self, name: str) -> str:
        """The buffer, once it is certain to have the layout that the plan assumes."""
        if source := self._unchecked.pop(name, None):
            buffer = self.plan.buffers[name]
            layout = f"{_tuple(buffer.sizes)}, {_tuple(buffer.strides)}"
            dtype = self.argument(buffer.dtype)
            self.lines.append(f"{name} = conform({name}, {layout}, {dtype}, {source!r})")
        return name


def _fills_huge_pages(plan: Plan, buffer: Buffer) -> bool:
    count = buffer.view().numel
    return (
        (isinstance(count, int) or all(size.name in plan.hints for size in symbols(count)))
        and plan.hint(count) * buffer.dtype.itemsize >= 2 * HUGE_PAGE
        and is_dense(buffer.sizes, buffer.strides)
    )


def _label(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in text)


def _tuple(items: Sequence[object]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def _pattern(results: Results) -> str:
    if isinstance(results, tuple):
        return _tuple([_pattern(part) for part in results])
    return results or "_"
