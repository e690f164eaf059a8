"""A plan: a whole graph as buffers, and the steps that fill them, in order.

Every name in a plan (of a buffer, a size symbol or any other value) is a variable of the launcher.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from .._core.index import Expr, dot, evaluate, symbols
from ..runtime.actions import Results
from ..runtime.expressions import Expression, variables_of
from ..runtime.program import Program
from .kernel import WRITES, Index, Kernel, kernel_indices, signature

# "temporary": the launcher allocates it. "result": a call returns it.
BufferSource = Literal["input", "constant", "temporary", "result"]


class Buffer(NamedTuple):
    """A tensor that exists at run time."""

    name: str
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    source: BufferSource
    # Buffers that may share memory have the same storage: the name of the first of them.
    storage: str

    def view(self) -> "View":
        return View(self.name, self.dtype, self.device, self.sizes, self.strides, 0)


@dataclass(frozen=True, slots=True)
class View:
    """A tensor of the graph: a window on a buffer."""

    buffer: str
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index  # In elements, from the buffer's data pointer.

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Index:
        return product(self.sizes)

    def address(self, coordinates: Sequence[Index]) -> Index:
        return dot(coordinates, self.strides, self.offset)

    def has_strides(self, strides: Sequence[Index]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.sizes, self.strides, strides))

    def restrided(
        self, sizes: Sequence[Index], strides: Sequence[Index], shift: Index = 0
    ) -> "View":
        offset = self.offset + shift
        return View(self.buffer, self.dtype, self.device, tuple(sizes), tuple(strides), offset)

    def narrowed(self, dim: int, start: Index, length: Index, step: Index = 1) -> "View":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim], strides[dim] = length, strides[dim] * step
        return self.restrided(sizes, strides, start * self.strides[dim])

    def permuted(self, order: Sequence[int]) -> "View":
        return self.restrided([self.sizes[d] for d in order], [self.strides[d] for d in order])


@dataclass(frozen=True, slots=True)
class Ref:
    """A value by name: a number known at run time, or anything that kernels do not look into."""

    name: str


Setting = str | torch.dtype | torch.device | torch.layout | torch.memory_format
# What a call takes or a plan returns, and what a node of a graph stands for. A callable is an
# operator or a graph, and a program is a compiled body.
Argument: TypeAlias = (
    View
    | Ref
    | Index
    | complex
    | Setting
    | Callable[..., object]
    | Program
    | Sequence["Argument"]
    | Mapping[str, "Argument"]
    | None
)
CallKind = Literal["library", "fallback", "glue", "collective", "wait"]


@dataclass(frozen=True, slots=True)
class Call:
    """Runs a function. Arguments nest in lists, tuples and dicts, down to views, refs, indices
    and constants. Calls keep their order among themselves."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Results
    # Library calls and fallbacks are counted under `op`; glue is arithmetic, views and checks.
    # A collective goes on using its buffers until a wait that writes its results.
    kind: CallKind
    op: str
    writes: frozenset[str] = frozenset()
    # An impure call runs though nothing uses it, and no later kernel runs ahead of it.
    pure: bool = True
    origins: tuple[str, ...] = ()
    code: str = field(default="", repr=False)  # Of a kernel that a target wrote, for people.


class Sliding(NamedTuple):
    """What makes a contraction a convolution. Each tuple has an entry for each spatial dim."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True, slots=True)
class Contraction:
    """Fills `result` with `left @ right + bias`, or with a window convolves `left` with `right`.

    All have one type, and a sum is rounded to it once. `result` is a fresh buffer. The step does
    what its formulas, its sums and its epilogue would do in turn, but a target may interleave them.
    """

    result: View
    left: View
    right: View
    bias: View | None = None  # Broadcast to a matmul's result; of a convolution, one per filter.
    window: Sliding | None = None
    # Each stores one element of an operand at each point. That operand's buffer is never allocated.
    formulas: tuple[Kernel, ...] = ()
    # It loads one element of the result at each point, and writes to no operand.
    epilogue: Kernel | None = None
    keeps_result: bool = True  # Otherwise only the epilogue sees the result.
    origins: tuple[str, ...] = ()

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.left, self.right) if self.bias is None else (self.left, self.right, self.bias)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.formulas if self.epilogue is None else (*self.formulas, self.epilogue)

    @property
    def op(self) -> str:
        """The name of ATen's op, under which it is counted."""
        plain, biased = ("mm", "addmm") if self.result.rank == 2 else ("bmm", "baddbmm")
        name = "convolution" if self.window else plain if self.bias is None else biased
        return f"aten.{name}.default"


@dataclass(frozen=True, slots=True)
class Let:
    """Names a number that is computed from other numbers, or from a tensor's sizes."""

    name: str
    value: Expression

    @property
    def uses(self) -> frozenset[str]:
        return variables_of(self.value)


@dataclass(frozen=True, slots=True)
class Allocate:
    buffer: str
    reuses: str | None = None  # A buffer of the same size in bytes, which it takes the place of.


@dataclass(frozen=True, slots=True)
class Release:
    names: tuple[str, ...]


Step = Kernel | Contraction | Call | Let | Allocate | Release


@dataclass(frozen=True, slots=True)
class Plan:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    buffers: Mapping[str, Buffer]
    constants: Mapping[str, object] = field(default_factory=dict)
    # A typical value of each size symbol. It steers choices of speed, never of meaning.
    hints: Mapping[str, int] = field(default_factory=dict)

    def hint(self, index: Index) -> int:
        return index if isinstance(index, int) else evaluate(index, self.hints)

    def storage(self, name: str) -> str:
        """Returns what to track a variable under, so that buffers which may alias count as one."""
        buffer = self.buffers.get(name)
        return name if buffer is None else buffer.storage


def product(sizes: Sequence[Index]) -> Index:
    return math.prod(sizes)


def leaves(value: object) -> Iterator[Any]:
    """Returns everything inside a call's arguments or results, or a plan's outputs."""
    if isinstance(value, int | View):  # Most are, and the test for a mapping is slow.
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, Mapping):
        yield from leaves(list(value.values()))
    else:
        yield value


def names_in(value: object) -> set[str]:
    """Returns the variables needed to build an argument."""
    names: set[str] = set()
    for leaf in leaves(value):
        if isinstance(leaf, View):
            names.add(leaf.buffer)
            layout = *leaf.sizes, *leaf.strides, leaf.offset
            names.update(s.name for i in layout if type(i) is not int for s in symbols(i))
        elif isinstance(leaf, Ref):
            names.add(leaf.name)
        elif isinstance(leaf, Expr):
            names.update(symbol.name for symbol in symbols(leaf))
    return names


def plan_indices(plan: Plan) -> Iterator[Index]:
    for buffer in plan.buffers.values():
        yield from buffer.sizes + buffer.strides
    arguments = [plan.outputs]
    for step in plan.steps:
        if isinstance(step, Kernel):
            yield from kernel_indices(step)
        elif isinstance(step, Contraction):
            arguments.append((step.result, step.operands))
            yield from (index for kernel in step.kernels for index in kernel_indices(kernel))
        elif isinstance(step, Call):
            arguments.append((step.args, step.kwargs))
    for leaf in leaves(arguments):
        if isinstance(leaf, View):
            yield from (*leaf.sizes, *leaf.strides, leaf.offset)
        elif isinstance(leaf, Expr):
            yield leaf


def reads(step: Step) -> set[str]:
    """Returns the variables whose value, or for a buffer whose contents, a step looks at."""
    if isinstance(step, Kernel):
        _, sizes, scalars = signature(step)
        loaded = {instr.attr.buffer for instr in step.body if instr.op == "load"}
        return loaded.union(scalars, [size.name for size in sizes])
    if isinstance(step, Contraction):
        inside = {step.result.buffer}.union(*map(writes, step.formulas))
        return names_in((step.result, step.operands)).union(*map(reads, step.kernels)) - inside
    if isinstance(step, Call):
        return names_in((step.target, step.args, step.kwargs))
    return set(step.uses) if isinstance(step, Let) else set()


def writes(step: Step) -> set[str]:
    """Returns the variables that a step defines, and the buffers that it changes."""
    if isinstance(step, Kernel):
        return {instr.attr.buffer for instr in step.accesses(WRITES)}
    if isinstance(step, Contraction):
        kept = {step.result.buffer} if step.keeps_result else set()
        return kept | writes(step.epilogue) if step.epilogue else kept
    if isinstance(step, Call):
        return {name for name in leaves(step.results) if name} | step.writes
    return {step.name} if isinstance(step, Let) else set()
