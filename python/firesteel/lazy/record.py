"""Recording a call of an op that has a generated node, or of its in-place and `out=` variants."""

import math
import traceback
from collections.abc import Collection, Sequence
from typing import Any, cast

import torch

from .._compat.tensors.dispatch import OpOverload
from ..user_code.frames import is_users_file
from . import scalars
from .errors import Rejected, Unrecordable
from .layout import LazyLayout, scalar_layout
from .memory import Alias, copied, read, whole_of, write
from .nodes import Number, OpNode, Scalar, node_type, substitute
from .overlap import require_apart
from .run import current_trace
from .shapes import Args, Kwargs, can_be_lazy, infer
from .state import lock
from .tensor import LazyTensor, rebind, wrap, wrap_view
from .trace import Cell, Tape

# Past this many distinct calls of one op, its nodes are forgotten and inferred again.
_MAX_KNOWN_CALLS = 4096
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_HASHABLE = (str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NO_NAMES = frozenset[str]()

# What a call gives its node to read: a tensor, or a number that is not compiled in.
_Source = Alias | float


class OpRecorder:
    """Records one op. It remembers the node of each distinct call."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self._type = node_type(op)
        self._positional_names = self._type.positional_names
        self._is_pointwise = torch.Tag.pointwise in op.tags
        self._number_names = scalars.NAMES if op in scalars.FORMULAS else _NO_NAMES
        # None for a call whose numbers cannot be operands.
        self._nodes: dict[Args, OpNode | None] = {}

    def record(self, args: Args, kwargs: Kwargs) -> object:
        with lock:
            trace = current_trace()
            node, sources = self.find(trace, args, kwargs)
            row = push(trace, node, sources)
            base = cast(LazyTensor, args[0]) if node.gives_views else None
            if node.layout is not None:
                return _result(trace, row, node.layout, base)
            results = node.results
            assert results.container is not None
            return results.container(
                value if item is None else _result(trace, trace.push(item, (row,)), value, base)
                for value, item in zip(results.values, node.items)
            )

    def find(self, trace: Tape, args: Args, kwargs: Kwargs) -> tuple[OpNode, list[_Source]]:
        """Find the call's node, and the alias or number of each operand."""
        names, values, keywords = self._positional_names, args, None
        if kwargs:
            names = keywords = (*names[: len(args)], *kwargs)
            values = (*args, *kwargs.values())
        for number_names in (self._number_names, _NO_NAMES):
            sources: list[_Source] = []
            key = _key(trace, names, values, number_names, sources, [keywords, trace.default_dtype])
            try:
                node = self._nodes[key]
            except KeyError:
                node = self._learn(key, names, values, len(args), number_names, sources)
            if node is not None and (node.scalar is None or _all_fit(sources, node.scalar)):
                return node, sources
        raise AssertionError("a call with constant numbers always has a node")

    def _learn(
        self,
        key: Args,
        names: tuple[str, ...],
        values: Args,
        positional: int,
        number_names: frozenset[str],
        sources: list[_Source],
    ) -> OpNode | None:
        def split(given: Sequence[object]) -> tuple[Args, Kwargs]:
            return tuple(given[:positional]), dict(zip(names[positional:], given[positional:]))

        layouts = [source.layout for source in sources if type(source) is Alias]
        numbers = [source for source in sources if not isinstance(source, Alias)]
        remaining = iter(layouts)
        values = substitute(values, lambda x: next(remaining) if torch.is_tensor(x) else x)
        results = infer(self.op, *split(values))
        if results.are_views and results.values[0].dtype is not layouts[0].dtype:
            raise Unrecordable("it reinterprets memory")
        node = None
        if not numbers:
            node = self._type(*split(values), results)
        elif dtype := scalars.compute_type(
            self.op, layouts[0].dtype, results.values[0].dtype, numbers
        ):
            scalar = Scalar(scalar_layout(dtype, results.values[0].device))
            given = [
                Number(type(x), scalar) if name in number_names and type(x) in (int, float) else x
                for name, x in zip(names, values)
            ]
            node = self._type(*split(given), results)
        if node is not None:
            node.origin = _users_line()
        if len(self._nodes) >= _MAX_KNOWN_CALLS:
            self._nodes.clear()
        self._nodes[key] = node
        return node

    def in_place(self, args: Args, kwargs: Kwargs) -> object:
        target = writable(args[0])
        with lock:
            trace = current_trace()
            node, sources = self.find(trace, args, kwargs)
            result, wanted = node.results.values[0], target.layout
            if result is not wanted and not (
                result.shape == wanted.shape and torch.can_cast(result.dtype, wanted.dtype)
            ):
                raise Rejected("its result does not fit the tensor that it updates")
            if len(sources) > 1:
                require_apart(target, sources[1:], self._is_pointwise)
            write(target, trace, push(trace, node, sources), result)
        return args[0]

    def in_place_view(self, args: Args, kwargs: Kwargs) -> object:
        if not isinstance(args[0], LazyTensor):
            raise Unrecordable("it writes to a plain tensor")
        rebind(args[0], cast(LazyTensor, self.record(args, kwargs))._alias)
        return args[0]

    def into(self, out_names: list[str], args: Args, kwargs: Kwargs) -> object:
        outs = [kwargs[name] for name in out_names]
        targets = [writable(out) for out in outs]
        kwargs = {name: value for name, value in kwargs.items() if name not in out_names}
        with lock:
            trace = current_trace()
            node, sources = self.find(trace, args, kwargs)
            layouts = node.results.values
            wanted = [(target.layout.shape, target.layout.dtype) for target in targets]
            if wanted != [x and (x.shape, x.dtype) for x in layouts] or node.results.are_views:
                raise Unrecordable("its `out` has another shape or dtype than its result")
            for position, target in enumerate(targets):
                require_apart(target, sources, self._is_pointwise)
                require_apart(target, targets[:position], elementwise=False)
            row = push(trace, node, sources)
            rows = [trace.push(item, (row,)) for item in node.items if item] or [row]
            for target, row, layout in zip(targets, rows, layouts):
                write(target, trace, row, layout)
        return outs[0] if len(outs) == 1 else tuple(outs)


def _key(
    trace: Tape,
    names: Sequence[str],
    values: Sequence[Any],
    number_names: Collection[str],
    sources: list[_Source],
    key: list[object],
) -> Args:
    """Extend `key` with what tells this call from others of its op, and `sources` with operands."""
    for position, value in enumerate(values):
        kind = type(value)
        if kind is LazyTensor and not (alias := value._alias).is_reinterpreted:
            sources.append(alias)
            key.append(alias.layout)
        elif kind is list or kind is tuple:
            are_sizes = not value or type(value[0]) is int
            key.append(tuple(value) if are_sizes else _key(trace, (), value, (), sources, []))
        elif (kind is float or kind is int) and number_names and names[position] in number_names:
            sources.append(value)
            key.append(kind)
        elif kind is int or value is None or kind in _HASHABLE:
            key.append(value)
        elif kind is bool or kind is float or kind is complex:
            # `==` would confuse True with 1 and 0.0 with -0.0, and never match a NaN.
            key.append((kind, repr(value)))
        elif isinstance(value, torch.Tensor):
            sources.append(alias := readable(value, trace))
            key.append(alias.layout)
        else:
            raise Unrecordable(f"it takes a {kind.__name__}")
    return tuple(key)


def _all_fit(sources: list[_Source], scalar: Scalar) -> bool:
    """Whether the scalar's type holds each number. Eager decides for each op what else happens."""
    limit = scalars.LIMITS[scalar.layout.dtype]
    for source in sources:
        if not isinstance(source, Alias) and limit < abs(source) < math.inf:
            return False
    return True


def readable(tensor: torch.Tensor, trace: Tape) -> Alias:
    """Get an operand's alias. A plain tensor is copied, as it may change before the trace runs."""
    if isinstance(tensor, LazyTensor):
        if tensor._alias.is_reinterpreted:
            raise Unrecordable("an operand reinterprets memory")
        return tensor._alias
    if type(tensor) not in _PLAIN_TYPES or not can_be_lazy(tensor):
        raise Unrecordable("an operand is not a strided tensor")
    trace.held_bytes += tensor.nbytes
    return copied(tensor, keep_gaps=False)


def writable(tensor: object) -> Alias:
    if not isinstance(tensor, LazyTensor):
        raise Unrecordable("it writes to a plain tensor")
    if tensor._alias.is_reinterpreted:
        raise Unrecordable("an operand reinterprets memory")
    if tensor._alias.cell.home is not None and tensor._alias.cell.is_lent():
        raise Unrecordable("it writes to memory that an array shares")
    if tensor._alias.layout.overlaps:
        raise Rejected("it writes to elements that share memory")
    return tensor._alias


def push(trace: Tape, node: OpNode, sources: list[_Source]) -> int:
    operands = []
    for source in sources:
        if not isinstance(source, Alias):
            assert node.scalar is not None
            operands.append(trace.push_input(node.scalar, source))
        elif (basis := source.basis) and basis is source.cell.contents and basis.trace is trace:
            operands.append(source.row)
        else:
            operands.append(read(source, trace))
    return trace.push(node, operands)


def _result(trace: Tape, row: int, layout: LazyLayout, base: LazyTensor | None) -> LazyTensor:
    if base is None:
        cell = Cell(layout)
        trace.assign(cell, row)
        return wrap(Alias(cell, layout, cell.contents, row))
    cell = base._alias.cell
    return wrap_view(Alias(cell, layout, whole_of(cell, trace), row), base)


def _users_line() -> str:
    for frame, line in traceback.walk_stack(None):
        code = frame.f_code
        if is_users_file(code.co_filename):
            return "".join(traceback.format_list([(code.co_filename, line, code.co_name, None)]))
    return ""
