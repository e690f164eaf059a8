"""The plan while it is being written."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule, Node

from .._compat.runtime import is_unallocated_zeros
from .._compat.tensors.symbols import Symbolic, is_ragged
from .._core.index import Expr
from ..context.options import Options
from ..ir.dtypes import STORABLE, Number
from ..ir.kernel import Index
from ..ir.plan import Argument, Buffer, BufferSource, Plan, Ref, Step, View
from ..ir.target import Targets
from ..runtime import Program
from ..runtime.expressions import Expression, Variable, apply
from .sizes import SizeLets


class Decline(Exception):
    """Raised by a lowering that does not cover its arguments. The op then runs its ATen kernel."""


@dataclass(frozen=True, slots=True)
class RuntimeScalar(Ref):
    """A float or a bool that is known at run time. Integers are indices."""


# What an op gets where its schema says `Scalar`, and where a number may stand for a tensor.
Scalar = Number | Expr | RuntimeScalar
TensorOrScalar = View | Scalar


@dataclass(frozen=True, slots=True)
class Layouts:
    """Where tensors may lie otherwise than traced."""

    flexible: frozenset[Node] = frozenset()  # These take and give tensors with any strides.
    channels_last: frozenset[Node] = frozenset()  # Those of them that give their images so.


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether kernels can address it: its elements lie in memory as its strides say."""
    return (
        tensor.dtype in STORABLE
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not tensor.is_neg()
        and not tensor.is_nested
        and not is_unallocated_zeros(tensor)
    )


def _footprint(view: View) -> Hashable:
    return view.offset, *[dim for dim in zip(view.sizes, view.strides) if dim[0] != 1]


class Draft:
    # Lowers a graph on the given values, among the plan's own steps. The driver provides it.
    inline: Callable[[GraphModule, Sequence[Argument]], tuple[Argument, ...]]

    def __init__(
        self, options: Options, targets: Targets, compile_subgraph: Callable[[GraphModule], Program]
    ) -> None:
        self.options, self.targets = options, targets
        self.program_of = functools.cache(compile_subgraph)
        self.steps: list[Step] = []
        self.buffers: dict[str, Buffer] = {}
        self.constants: dict[str, object] = {}
        self.sizes = SizeLets(self.steps.append)
        # What each node stands for: a view, an index, a ref or a constant, or tuples of them.
        self.values: dict[Node, Argument] = {}
        # Integers as the launcher computes them. An index is simplified by what run-time checks
        # will establish, so those checks cannot be made on it.
        self.exact: dict[Node, Ref] = {}
        self.layouts = Layouts()
        # The run-time numbers that have been checked not to overflow a type.
        self.fitted: set[tuple[Index | RuntimeScalar, torch.dtype]] = set()
        self._numbers = itertools.count()
        self._updates: dict[Hashable, str] = {}

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def temporary(
        self,
        dtype: torch.dtype,
        device: torch.device,
        sizes: tuple[Index, ...],
        strides: tuple[Index, ...],
    ) -> View:
        name = self.fresh_name("b")
        self.buffers[name] = Buffer(name, dtype, device, sizes, strides, "temporary", name)
        return self.buffers[name].view()

    def note_update(self, window: View, original: str) -> None:
        """Notes that the window's buffer differs from `original` only in the window."""
        self._updates[window.buffer, _footprint(window)] = original

    def updated(self, x: View, window: View, part: View) -> View | None:
        """Returns `x` with `part` in a window, if the buffer of `part` is that already."""
        original = self._updates.get((part.buffer, _footprint(part)))
        if original != x.buffer or _footprint(window) != _footprint(part):
            return None
        result = replace(x, buffer=part.buffer)
        self.note_update(result, x.buffer)
        return result

    def adopt(
        self, name: str, example: object, source: BufferSource, storage: str | None = None
    ) -> Argument:
        """Returns what stands for a launcher variable that holds something like `example`."""
        if isinstance(example, torch.Tensor):
            plain = is_plain(example)
            sizes = self.sizes.indices(example.shape) if plain else ()
            strides = self.sizes.indices(example.stride()) if plain else ()
            self.buffers[name] = buffer = Buffer(
                name, example.dtype, example.device, sizes, strides, source, storage or name
            )
            return buffer.view() if plain else Ref(name)
        if is_ragged(example):
            return Ref(name)
        if isinstance(example, torch.SymInt):
            return self.sizes.index(example)
        if isinstance(example, Symbolic):
            return RuntimeScalar(name)
        return example if isinstance(example, int | float) else Ref(name)

    def learn_symbols(self, examples: Mapping[str, object]) -> None:
        """Defines the symbols that these launcher variables bring."""
        found: list[tuple[Symbolic, Expression]] = []
        for name, example in examples.items():
            variable = Variable(name)
            if isinstance(example, Symbolic) and not is_ragged(example):
                found.append((example, variable))
            elif isinstance(example, torch.Tensor) and not example.is_nested:
                queries: list[tuple[Index | torch.SymInt, Expression]] = [
                    (size, apply("size", variable, d)) for d, size in enumerate(example.shape)
                ]
                if example.layout is torch.strided:
                    strides = enumerate(example.stride())
                    queries += [(step, apply("stride", variable, d)) for d, step in strides]
                    queries.append((example.storage_offset(), apply("storage_offset", variable)))
                found += [(x, query) for x, query in queries if isinstance(x, torch.SymInt)]
        self.sizes.define(found)

    def finish(self, inputs: list[str], outputs: tuple[Argument, ...]) -> Plan:
        steps = tuple(self.steps)
        return Plan(tuple(inputs), steps, outputs, self.buffers, self.constants, self.sizes.hints)
