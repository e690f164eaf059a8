"""The nodes of a trace. An op's node type is generated from its schema.

A node says what is computed from operands of which layouts, and not from which values. So one
node serves every call like it, and its shapes are inferred once.
"""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from .._compat.ops.operators import operator_name, schema_of
from .._compat.tensors.dispatch import OpOverload
from .layout import LazyLayout
from .shapes import Args, Kwargs, Results, infer


class Node:
    def __init__(self, text: str, layout: LazyLayout | None) -> None:
        self.text = text
        # None for an op with several results, which `Item` nodes take apart.
        self.layout = layout
        self.label = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return self.label

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.text == other.text


class Primitive(Node):
    """A node with no ATen op."""

    layout: LazyLayout

    def __init__(self, layout: LazyLayout, position: int = 0) -> None:
        super().__init__(f"{type(self).__name__.lower()}({position or ''}) -> {layout}", layout)
        self.position = position


class Data(Primitive):
    """A tensor that exists, handed to each run."""


class Scalar(Primitive):
    """A Python number, handed to each run as a tensor so that its value is not compiled in."""


class Cast(Primitive):
    """Its operand, broadcast and converted to this layout."""


class Item(Primitive):
    """One result of an op that has several."""


class Window(Primitive):
    """What a view with this layout sees of a storage."""


class Update(Primitive):
    """A storage after its second operand was written to a view with this layout."""


# Users' manifests spell these names.
PRIMITIVES = {kind.__name__.lower(): kind for kind in Primitive.__subclasses__()}


@functools.lru_cache(maxsize=4096)
def primitive(kind: type[Primitive], layout: LazyLayout) -> Primitive:
    return kind(layout)


@dataclass(frozen=True, slots=True)
class Number:
    """Stands among a node's arguments for a Python number that is an operand."""

    kind: type
    scalar: Scalar

    def __repr__(self) -> str:
        return f"{self.kind.__name__} as {self.scalar.layout}"


class OpNode(Node):
    """A call of `op`. Among its arguments a `LazyLayout` stands for each tensor."""

    op: ClassVar[OpOverload]
    operand_names: ClassVar[tuple[str, ...]]
    attribute_names: ClassVar[tuple[str, ...]]
    positional_names: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Kwargs]

    def __init__(self, args: Args, kwargs: Kwargs, results: Results | None = None) -> None:
        self.args = substitute(args, lambda value: value)
        self.kwargs = dict(zip(kwargs, substitute(tuple(kwargs.values()), lambda value: value)))
        self.results = results = results or infer(self.op, self.args, self.kwargs)
        self.gives_views = results.are_views
        self.items = [
            Item(result, position) if isinstance(result, LazyLayout) else None
            for position, result in enumerate(results.values if results.container else ())
        ]
        self.scalar: Scalar | None = next(
            (x.scalar for x in (*args, *kwargs.values()) if isinstance(x, Number)), None
        )
        # The user's line that first made it, as in a traceback.
        self.origin = ""
        given = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        text = f"{operator_name(self.op)}({given}) -> {', '.join(map(repr, results.values))}"
        super().__init__(text, None if results.container else results.values[0])

    def arguments(self) -> Kwargs:
        """Name the operands and then the attributes, with defaults filled in."""
        given = self.defaults | dict(zip(self.positional_names, self.args)) | self.kwargs
        return {name: given[name] for name in (*self.operand_names, *self.attribute_names)}

    @classmethod
    def describe(cls) -> str:
        schema = schema_of(cls.op)
        types = {argument.name: argument.real_type for argument in schema.arguments}

        def listed(names: tuple[str, ...]) -> str:
            defaults = {name: f" = {value!r}" for name, value in cls.defaults.items()}
            return ", ".join(f"{name}: {types[name]}{defaults.get(name, '')}" for name in names)

        results = ", ".join(str(result.type) for result in schema.returns)
        parts = f"operands({listed(cls.operand_names)}) attributes({listed(cls.attribute_names)})"
        return f"{operator_name(cls.op)} {parts} -> ({results})"


@functools.cache
def node_type(op: OpOverload) -> type[OpNode]:
    arguments = schema_of(op).arguments
    operands = tuple(a.name for a in arguments if holds_tensors(a.type))
    members = {
        "op": op,
        "operand_names": operands,
        "attribute_names": tuple(a.name for a in arguments if a.name not in operands),
        "positional_names": tuple(a.name for a in arguments if not a.kwarg_only),
        "defaults": {a.name: a.default_value for a in arguments if a.has_default_value()},
    }
    return type(operator_name(op).replace(".", "_"), (OpNode,), members)


def holds_tensors(kind: Any) -> bool:
    return isinstance(kind, torch.TensorType) or any(map(holds_tensors, kind.containedTypes()))


def substitute(values: Args, replace: Callable[[object], object]) -> Args:
    """Copy some arguments, with each value in them replaced in order."""
    return tuple(
        [replace(member) for member in value] if isinstance(value, list | tuple) else replace(value)
        for value in values
    )
