"""Writes the Python function that runs a plan."""

import keyword
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._compat.operators import operator_name, operator_path
from .._core.index import Expr
from ..ir.kernel import Index, Kernel
from ..ir.plan import Allocate, Call, Let, Plan, Ref, Release, Results, View, leaves
from ..runtime.program import CompiledKernel, OperatorName, Program
from ..runtime.watching import Step

# torch's own Python bindings parse their arguments in a third of the time that `torch.ops` takes.
_BINDINGS = {f"aten.{op}.out": f"torch.{op}" for op in ("mm", "addmm", "bmm", "baddbmm")}


class Launch(NamedTuple):
    name: str
    kernel: CompiledKernel
    buffers: Sequence[str]
    numbers: Sequence[Index | str]


def write_program(plan: Plan, launches: Mapping[int, Launch], trust_inputs: bool) -> Program:
    """`launches` has an entry for each kernel, by its position among the steps."""
    writer = _Writer(plan, trust_inputs)
    steps = []
    for position, step in enumerate(plan.steps):
        match step:
            case Kernel():
                writer.launch(launch := launches[position])
                steps.append(Step(launch.name, len(writer.lines), position, step.origins))
            case Call():
                writer.call(step)
                if step.kind != "glue":
                    steps.append(Step(step.op, len(writer.lines), position, step.origins))
            case Let():
                writer.lines.append(f"{step.name} = {step.text}")
            case Allocate():
                writer.allocate(step)
            case Release():
                writer.lines.append(f"del {', '.join(step.names)}")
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
        steps=tuple(steps),
    )


class _Writer:
    def __init__(self, plan: Plan, trust_inputs: bool) -> None:
        self.plan = plan
        self.constants = dict(plan.constants)
        self.lines = [f"{_tuple(plan.inputs)} = args", "args.clear()"]
        self._constant_names: dict[int, str] = {}
        # The buffers whose layout is yet to be checked, and where each came from.
        self._unchecked = {} if trust_inputs else dict.fromkeys(plan.inputs, "its caller")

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
        layout = f"{_tuple(buffer.sizes)}, {_tuple(buffer.strides)}"
        if step.reuses is not None:
            old = self.plan.buffers[step.reuses]
            text = self._checked(old.name)
            if (old.sizes, old.strides) != (buffer.sizes, buffer.strides):
                text = f"reinterpret({text}, {layout}, 0)"
            text += f"; del {old.name}"
        elif buffer.device.type == "cpu":
            text = f"empty_cpu({layout}, {self.argument(buffer.dtype)})"
        elif buffer.device.type == "cuda":
            text = f"empty_cuda({layout}, {self.argument(buffer.dtype)}, {buffer.device.index})"
        else:
            kind = f"dtype={self.argument(buffer.dtype)}, device={self.argument(buffer.device)}"
            text = f"torch.empty_strided({layout}, {kind})"
        self.lines.append(f"{buffer.name} = {text}")

    def argument(self, value: Any, exact_layout: bool = False) -> str:
        if isinstance(value, View):
            if value == self.plan.buffers[value.buffer].view():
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

    def _constant(self, value: Any) -> str:
        if id(value) not in self._constant_names:
            path = operator_path(value)
            label = str(value) if isinstance(value, torch.dtype) else "_".join(path or ["value"])
            label = "".join(c if c.isascii() and c.isalnum() else "_" for c in label)
            name = self._constant_names[id(value)] = f"{label}_{len(self._constant_names)}"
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


def _tuple(items: Sequence[object]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def _pattern(results: Results) -> str:
    if isinstance(results, tuple):
        return _tuple([_pattern(part) for part in results])
    return results or "_"
