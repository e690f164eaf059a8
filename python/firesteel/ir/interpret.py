"""What a kernel means: each instruction, on torch tensors, over the whole grid of its loops.

A value has a dimension for each loop, of size 1 where it does not change with that loop.
"""

import builtins
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.index import Expr, evaluate, symbols, variables
from .contraction import formula_for
from .dtypes import Number, convert
from .kernel import (
    WRITES,
    Index,
    Instr,
    Kernel,
    binding_of,
    const_value,
    is_total,
    mask_of,
    signature,
)
from .ops import IDENTITIES, OPS
from .plan import Contraction, View
from .printer import format_instr
from .rows import dependencies

_INDEX_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    # A divisor is zero only at points that do not run.
    "floordiv": lambda a, b: a // torch.where(b == 0, 1, b),
    "mod": lambda a, b: a % torch.where(b == 0, 1, b),
}
_SCATTERS = {"add": "sum", "mul": "prod", "minimum": "amin", "maximum": "amax"}


class UndefinedBehaviour(Exception):
    """The kernel did what no target has to survive, so the pass that made it is wrong."""


def run_kernel(kernel: Kernel, *args: Any) -> None:
    """Takes the tensors, the integers and the floats of `signature(kernel)`."""
    names = _parameters(kernel)
    if len(args) != len(names):
        raise TypeError(f"the kernel takes ({', '.join(names)}), not {len(args)} arguments")
    with torch.no_grad(), torch.device(kernel.device):
        _Run(kernel, dict(zip(names, args))).run()


def run_contraction(step: Contraction, given: Mapping[str, Tensor | Number]) -> None:
    """Takes the tensors and the numbers that the step reads and writes, by name."""
    values = dict(given)
    sizes = {name: value for name, value in given.items() if isinstance(value, int)}
    inside = [x for x in (step.left, step.right) if formula_for(step, x)]
    for x in inside if step.keeps_result else [*inside, step.result]:
        values[x.buffer] = torch.empty(evaluate(x.numel, sizes), dtype=x.dtype, device=x.device)

    def tensor(x: View) -> Tensor:
        whole = values[x.buffer]
        assert isinstance(whole, Tensor)
        shape, strides = ([evaluate(n, sizes) for n in each] for each in (x.sizes, x.strides))
        return whole.as_strided(shape, strides, whole.storage_offset() + evaluate(x.offset, sizes))

    def run(kernel: Kernel) -> None:
        run_kernel(kernel, *[values[name] for name in _parameters(kernel)])

    for formula in step.formulas:
        run(formula)
    with torch.no_grad():
        # In 64 bits, so that the order of the sums hardly shows.
        wide = torch.float64 if step.result.dtype.is_floating_point else torch.int64
        left, right, *bias = (tensor(x).to(wide) for x in step.operands)
        if step.window:
            stride, padding, dilation, groups = step.window
            settings = stride, padding, dilation, False, [0] * len(stride), groups
            sums = torch.convolution(left, right, bias[0] if bias else None, *settings)
        else:
            sums = sum(bias, left @ right)
        tensor(step.result).copy_(sums)
    if step.epilogue:
        run(step.epilogue)


def _parameters(kernel: Kernel) -> list[str]:
    buffers, sizes, scalars = signature(kernel)
    return [*buffers, *[size.name for size in sizes], *scalars]


class _Run:
    def __init__(self, kernel: Kernel, args: Mapping[str, Any]) -> None:
        self.kernel = kernel
        self.args = args
        self.sizes = {size.name: args[size.name] for size in signature(kernel).symbols}
        self.grid = [max(evaluate(loop.extent, self.sizes), 0) for loop in kernel.loops]
        self.rows = self.grid[: len(kernel.outer)]
        self.row_length = math.prod(self.grid[len(kernel.outer) :])
        self.varies = [not loops.isdisjoint(kernel.inner) for loops in dependencies(kernel)]
        self.values: list[Any] = []
        # For each buffer: the elements written so far, and the row and the point that wrote each.
        self.written: dict[str, list[Tensor]] = {}

    def run(self) -> None:
        body = self.kernel.body
        for position, instr in enumerate(body):
            self.values.append(self.value(position, instr))
        for position, instr in enumerate(body):
            if instr.op in WRITES:
                self.write(position, instr)
        for position, instr in enumerate(body):
            if instr.op == "check" and not self.spread(position, self.values[instr.args[0]]).all():
                raise getattr(builtins, instr.attr.error)(instr.attr.message)

    def undefined(self, position: int, problem: str) -> UndefinedBehaviour:
        line = format_instr(position, self.kernel.body[position])
        return UndefinedBehaviour(f"{line}: {problem}")

    def number(self, number: Number, dtype: torch.dtype) -> Tensor:
        return torch.full([1] * len(self.grid), number, dtype=dtype)

    def spread(self, position: int, value: Tensor) -> Tensor:
        """Returns the value at each point where the instruction runs."""
        once = self.rows + [1] * len(self.kernel.inner)
        return value.expand(self.grid if self.varies[position] else once)

    def value(self, position: int, instr: Instr) -> Tensor | None:
        op, dtype, _, attr = instr
        args = [self.values[arg] for arg in instr.args]
        match op:
            case "const":
                return self.number(const_value(instr), dtype)
            case "scalar":
                return self.number(float(self.args[attr]), dtype)
            case "index":
                return self.index(attr)
            case "bind":
                return args[0]
            case "load":
                memory, addresses, active = self.access(position, instr)
                loaded = torch.zeros(active.shape, dtype=dtype)
                loaded[active] = memory[addresses]
                return loaded
            case "cast":
                return args[0].to(dtype)
            case "bitcast":
                return args[0].view(dtype)
            case "where":
                return torch.where(*args)
            case "reduce" | "scan":
                return self.fold(instr, args[0])
            case "store" | "scatter" | "check":
                return None
        return OPS[op].meaning(*args)

    def index(self, index: Index) -> Tensor:
        if not isinstance(index, Expr):
            return self.number(index, torch.int64)
        if index.kind == "symbol":
            return self.number(self.sizes[index.name], torch.int64)
        if index.kind != "var":
            return functools.reduce(_INDEX_OPS[index.kind], map(self.index, index.args))
        if (bind := binding_of(index)) is not None:
            return self.values[bind]
        dim = self.kernel.loops.index(index)
        shape = [size if at == dim else 1 for at, size in enumerate(self.grid)]
        return torch.arange(self.grid[dim]).view(shape)

    def fold(self, instr: Instr, operand: Tensor) -> Tensor:
        """Scans each row by doubling. In float64, so that the order of the steps hardly shows."""
        wide = torch.float64 if instr.dtype.is_floating_point else instr.dtype
        rows = operand.to(wide).expand(self.grid).reshape(*self.rows, self.row_length)
        identity = convert(IDENTITIES[instr.attr](wide), wide)
        running = torch.cat([torch.full([*self.rows, 1], identity, dtype=wide), rows], -1)
        for power in range(self.row_length.bit_length()):
            step = 1 << power
            later = OPS[instr.attr].meaning(running[..., :-step], running[..., step:])
            running = torch.cat([running[..., :step], later], -1)
        running = running.to(instr.dtype)
        if instr.op == "scan":
            return running[..., 1:].reshape(self.grid)
        return running[..., -1].reshape(self.rows + [1] * len(self.kernel.inner))

    def access(self, position: int, instr: Instr) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the buffer's storage, the elements accessed, and the points that do so."""
        mask = mask_of(instr)
        active = self.number(True, torch.bool) if mask is None else self.values[mask]
        active = self.spread(position, active)
        for variable in variables(instr.attr.index):
            if (bind := binding_of(variable)) is not None:
                bound = self.spread(position, self.values[bind])[active]
                # The extent's symbols need not be arguments.
                extent = _known(variable.extent, self.sizes)
                if ((bound < 0) | (extent is not None and bound >= extent)).any():
                    raise self.undefined(position, f"{variable} is outside range({extent})")
        tensor = self.args[instr.attr.buffer]
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        width = instr.dtype.itemsize
        memory = memory[: len(memory) // width * width].view(instr.dtype)
        start = tensor.storage_offset() * tensor.itemsize // width
        addresses = start + self.spread(position, self.index(instr.attr.index))[active]
        if len(outside := addresses[(addresses < 0) | (addresses >= len(memory))]):
            problem = f"element {outside[0] - start} is outside the {len(memory) - start} it has"
            raise self.undefined(position, problem)
        return memory, addresses, active

    def write(self, position: int, instr: Instr) -> None:
        memory, addresses, active = self.access(position, instr)
        values = self.spread(position, self.values[instr.args[0]])[active]
        if not len(addresses):
            return
        points = torch.arange(active.numel()).view(active.shape)[active]
        per_row = self.row_length if self.varies[position] else 1
        within = points % per_row if instr.op == "store" else torch.zeros_like(points)
        rows = points // per_row
        if is_total(instr):
            rows, memory[addresses] = rows // self.rows[-1], 0
        self.claim(position, torch.stack([addresses, rows, within], 1))
        if instr.attr.combine:
            wide = torch.float64 if instr.dtype.is_floating_point else instr.dtype
            how = _SCATTERS[instr.attr.combine]
            combined = memory.to(wide).scatter_reduce(0, addresses, values.to(wide), how)
            memory[addresses] = combined[addresses].to(instr.dtype)
        else:
            order = torch.arange(len(addresses))
            last = torch.zeros(len(memory), dtype=torch.int64)
            memory[addresses] = values[last.scatter_reduce(0, addresses, order, "amax")[addresses]]

    def claim(self, position: int, writers: Tensor) -> None:
        """Checks that each element has one writer: a point for a store, a row for a scatter."""
        instr = self.kernel.body[position]
        written = self.written.setdefault(instr.attr.buffer, [])
        written.append(writers)
        addresses, rows, points = torch.cat(written).unbind(1)
        order = addresses.argsort()
        addresses, rows, points = addresses[order], rows[order], points[order]
        if ((addresses.diff() == 0) & ((rows.diff() != 0) | (points.diff() != 0))).any():
            writer = "points" if instr.op == "store" else "rows"
            raise self.undefined(position, f"two {writer} write one element")


def _known(index: Index, sizes: Mapping[str, int]) -> int | None:
    return evaluate(index, sizes) if all(s.name in sizes for s in symbols(index)) else None
