"""The function that runs a graph's pieces one after another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat.distributed.sharded import is_dtensor
from .._compat.runtime import is_profiling
from .._compat.tensors import symbols
from ..aot import CompiledBlock
from ..runtime.watching import FindWatcher, call_watched
from .boundary import is_size
from .dtensors import with_contiguous_shard
from .flat import FlatGraph
from .pieces import Piece


def link_whole(
    block: CompiledBlock, watcher: FindWatcher, always_watch: bool
) -> Callable[..., Any]:
    call, direct = block.call, block.direct

    def run_block(*args: Any) -> Any:
        return call_watched(watcher, call, *args) if always_watch or is_profiling() else call(*args)

    if direct is None or always_watch:
        return run_block

    def run_directly(*args: Any) -> Any:
        return run_block(*args) if is_profiling() else direct([*args])

    return run_directly


def link(
    gm: GraphModule,
    flat: FlatGraph,
    pieces: Sequence[Piece],
    blocks: Sequence[CompiledBlock],
    watchers: Sequence[FindWatcher],
    always_watch: bool,
) -> Callable[..., Any]:
    """Straight-line Python that drops each value as it hands it to its last reader."""
    source = _Source(flat)
    leaf_count, results = len(flat.order.leaves), set(flat.results)
    last_reader = {value: piece for piece in pieces for value in piece.boundary.values}
    for piece, block, watcher in zip(pieces, blocks, watchers):
        arguments = [
            *map(source.size, piece.boundary.sizes),
            *map(source.value, piece.boundary.values),
        ]
        source.lines.append(f"box = [{', '.join(arguments)}]")
        source.drop(
            [
                value
                for value in piece.boundary.values
                if value >= leaf_count and last_reader[value] is piece and value not in results
            ]
        )
        outputs = [leaf_count + piece.start + row for row in piece.outputs]
        targets = f"{', '.join(map(source.value, outputs))}, = " if outputs else ""
        if block.direct is not None:
            source.lines.append(f"{targets}{source.block(block.direct, watcher)}(box)")
        else:
            source.lines.append(f"{targets}{source.block(block.call, watcher)}(*box)")
        source.drop(
            [value for value in outputs if value not in last_reader and value not in results]
        )
        for row in piece.feeds:
            source.check_strides(leaf_count + piece.start + row)
    returned = iter(flat.results)
    (outputs,) = gm.graph.output_node().args  # type: ignore[assignment]
    items = [
        source.value(next(returned)) if isinstance(x, Node) else source.constant(x) for x in outputs
    ]
    source.lines.append(f"return ({''.join(item + ', ' for item in items)})")
    return source.function(always_watch)


class _Source:
    """Holds only names made here. All else is reached through the namespace."""

    def __init__(self, flat: FlatGraph) -> None:
        self._flat = flat
        self._namespace = {**symbols.python_names(), "with_strides": with_strides}
        self._size_names: dict[Any, str] = {}
        self._size_lines: list[str] = []
        self._watched: dict[str, Callable[..., Any]] = {}
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        name = f"constant_{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def block(self, call: Callable[..., Any], watcher: FindWatcher) -> str:
        name = self.constant(call)
        self._watched[name] = functools.partial(call_watched, watcher, call)
        return name

    def value(self, value: int) -> str:
        flat = self._flat
        if value < flat.order.input_count:
            return f"args[{value}]"
        if value in flat.attributes:
            return self.constant(flat.attributes[value])
        return self._sizes(flat.examples[value]) if is_size(flat, value) else f"value_{value}"

    def size(self, expression: Any) -> str:
        if expression.is_number:
            return str(int(expression))
        if expression not in self._size_names:
            if expression.is_Symbol:
                source = self._flat.order.sources[expression]
                name, code = expression.name, f"args[{source.position}]{source.accessor}"
            else:
                for symbol in expression.free_symbols:
                    self.size(symbol)
                name, code = f"size_{len(self._size_names)}", symbols.python_source(expression)
            self._size_names[expression] = name
            self._size_lines.append(f"{name} = {code}")
        return self._size_names[expression]

    def _sizes(self, example: Any) -> str:
        if isinstance(example, tuple):
            listed = f"({''.join(self._sizes(size) + ', ' for size in example)})"
            return listed if type(example) is tuple else f"{self.constant(type(example))}({listed})"
        return (
            str(example) if isinstance(example, int) else self.size(symbols.expression_of(example))
        )

    def drop(self, values: list[int]) -> None:
        if values:
            self.lines.append(f"del {', '.join(map(self.value, values))}")

    def check_strides(self, value: int) -> None:
        """Its readers were compiled for eager's strides, which a view of a result may lack."""
        name, strides = self.value(value), self._sizes(self._flat.examples[value].stride())
        if is_dtensor(self._flat.examples[value]):
            self.lines.append(f"{name} = {self.constant(with_contiguous_shard)}({name})")
            return
        self.lines.append(
            f"if {name}.stride() != {strides}: {name} = with_strides({name}, {strides})"
        )

    def function(self, always_watch: bool) -> Callable[..., Any]:
        """The same code is defined twice, the second time with its blocks watched."""
        lines = ["if must_watch(): return run_watched(*args)", *self._size_lines, *self.lines]
        body = "".join(f"    {line}\n" for line in lines)
        code = compile(f"def run_blocks(*args):\n{body}", "<firesteel blocks>", "exec")

        def define(names: dict[str, Any]) -> Callable[..., Any]:
            exec(code, namespace := self._namespace | names)
            return namespace.pop("run_blocks")

        watched = define({**self._watched, "must_watch": lambda: False})
        if always_watch:
            return watched
        return define({"must_watch": is_profiling, "run_watched": watched})


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The same elements at these strides. Those of dimensions of size 1 do not matter."""
    shape = tensor.shape
    if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, tensor.stride(), strides)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(shape)
