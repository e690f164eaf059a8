"""A kernel: a nest of loops around a straight list of SSA instructions.

An instruction's value is named by its position. Beside the rows of `ops.OPS` there are:

| op      | args          | attr        | meaning                                                  |
|---------|---------------|-------------|----------------------------------------------------------|
| const   |               | see `const` | a number                                                 |
| index   |               | Index       | its value, as int64                                      |
| scalar  |               | name        | a float64 given at launch                                |
| bind    | int64         | extent      | lets indices use the value, as the var `v<position>`     |
| load    | [mask]        | Access      | an element; zero where the mask is false                 |
| cast    | x             |             | as `Tensor.to`; out of an integer's range, any value     |
| bitcast | x             |             | the same bits, in a type of the same width               |
| where   | mask, a, b    |             | `a` where the mask is true, else `b`                     |
| reduce  | x             | op          | `x` combined over all the inner loops                    |
| scan    | x             | op          | `x` combined over the inner points up to this one        |
| store   | x, [mask]     | Access      | writes; no two points write one element                  |
| scatter | x, [mask]     | Access      | writes or combines; points of one row may collide        |
| check   | condition     | Failure     | where it is false the launch raises, having run on       |

A *row* is all the inner points at one outer point. Rows are independent and run in any order.
A store that depends on no inner var happens once per row; a scatter happens at every point, and
the last point wins. A bound value lies in `range(extent)` wherever a memory access uses it with
a true mask. Loads see memory as it was before the kernel: a buffer is both loaded and stored only
at one and the same index, and is never both loaded and scattered to.

A store that combines with "add" is a *total*. It writes the sum of `x` over the last outer loop,
which its index leaves out. Only a target that `sums_across_rows` is given one.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._core.index import Expr, symbols, var, variables
from .dtypes import Number, convert

Index = int | Expr

WRITES = frozenset({"store", "scatter"})
ACCESSES = WRITES | {"load"}
EFFECTS = WRITES | {"check"}


class Access(NamedTuple):
    buffer: str
    # In elements, from the buffer's data pointer.
    index: Index  # type: ignore[assignment]
    combine: str | None = None  # Of a scatter: add, mul, minimum or maximum. None overwrites.


class Failure(NamedTuple):
    error: str  # The name of a built-in exception.
    message: str


class Instr(NamedTuple):
    op: str
    dtype: torch.dtype  # Of the result; for an effect, of its first operand.
    args: tuple[int, ...] = ()
    attr: Any = None


@dataclass(frozen=True, slots=True)
class Kernel:
    outer: tuple[Expr, ...]  # Loop vars, outermost first.
    inner: tuple[Expr, ...]
    body: tuple[Instr, ...]
    device: torch.device
    # Names of the graph nodes that it computes.
    origins: tuple[str, ...] = field(default=(), compare=False)

    @property
    def loops(self) -> tuple[Expr, ...]:
        return self.outer + self.inner

    @property
    def points(self) -> Index:
        return points_of(self.loops)

    def accesses(self, ops: frozenset[str] = ACCESSES) -> Iterator[Instr]:
        return (instr for instr in self.body if instr.op in ops)

    def indices(self) -> list[Index]:
        return [index for instr in self.body if (index := index_of(instr)) is not None]


class Signature(NamedTuple):
    """What a launch takes: the tensors, then the integers, then the floats."""

    buffers: dict[str, torch.dtype]
    symbols: tuple[Expr, ...]
    scalars: tuple[str, ...]


def points_of(loops: Iterable[Expr]) -> Index:
    return math.prod([loop.extent for loop in loops])


def kernel_indices(kernel: Kernel) -> list[Index]:
    """Returns every index in a kernel, the extents of its loops and binds too."""
    binds = [instr.attr for instr in kernel.body if instr.op == "bind"]
    return [loop.extent for loop in kernel.loops] + binds + kernel.indices()


def const(number: Number, dtype: torch.dtype) -> Instr:
    """Makes a constant. A float is hex text, so that NaN equals itself and the two zeros differ."""
    value = convert(number, dtype)
    return Instr("const", dtype, (), value.hex() if isinstance(value, float) else value)


def const_value(instr: Instr) -> Number:
    return float.fromhex(instr.attr) if isinstance(instr.attr, str) else instr.attr


def index_of(instr: Instr) -> Index | None:
    if instr.op in ACCESSES:
        return instr.attr.index
    return instr.attr if instr.op == "index" else None


def is_total(instr: Instr) -> bool:
    return instr.op == "store" and instr.attr.combine is not None


def mask_of(instr: Instr) -> int | None:
    """Returns the mask of a load, a store or a scatter."""
    masks = instr.args if instr.op == "load" else instr.args[1:]
    return masks[0] if masks else None


def bound_var(position: int, extent: Index) -> Expr:
    return var(f"v{position}", extent)


def binding_of(variable: Expr) -> int | None:
    """Finds the `bind` behind a var; None for a loop var, whose name has no `v`."""
    name = variable.name
    return int(name[1:]) if name[0] == "v" else None


def operands(instr: Instr) -> tuple[int, ...]:
    """Returns the instructions that this one needs: its args, and the binds in its index."""
    index = index_of(instr)
    if not isinstance(index, Expr):
        return instr.args
    binds = [at for variable in variables(index) if (at := binding_of(variable)) is not None]
    return instr.args + tuple(sorted(binds)) if binds else instr.args


def signature(kernel: Kernel) -> Signature:
    buffers = {instr.attr.buffer: instr.dtype for instr in kernel.accesses()}
    used = [loop.extent for loop in kernel.loops] + kernel.indices()
    found = filter(None, map(symbols, used))
    sizes = {s: None for some in found for s in sorted(some, key=lambda s: s.name)}
    scalars = {instr.attr: None for instr in kernel.body if instr.op == "scalar"}
    return Signature(buffers, tuple(sizes), tuple(scalars))
