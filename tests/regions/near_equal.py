"""Stacks of layers of which one differs: a kind of place, a kind of value, and when it is set."""

import collections
import dataclasses
import functools
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.regions.support import WIDTH, Stack


class Plain:
    def __init__(self, value=None):
        self.value = value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


Named = collections.namedtuple("Named", "value")


class Layer(nn.Module):
    __slots__ = ("slot",)

    def __init__(self, use):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.use = use

    def forward(self, x):
        # Two matmuls make it worth a block of its own.
        return torch.tanh(self.use(self, self.linear(self.linear(x))))


def first(value):
    return value


def with_attribute(owner, value):
    owner.value = value
    return owner


def held_by(wrap, unwrap):
    return lambda layer, x: setattr(layer, "held", wrap(x)), lambda layer: unwrap(layer.held)


def value_of(owner):
    return owner.value


def called(function):
    return function()


# How to put a value in a layer, and how to get it out.
PLACES = {
    "attribute": held_by(first, first),
    "computed name": (held_by(first, first)[0], lambda layer: getattr(layer, "dleh"[::-1])),
    "slot": (lambda layer, x: object.__setattr__(layer, "slot", x), lambda layer: layer.slot),
    "vars": (lambda layer, x: vars(layer).update(held=x), lambda layer: layer.__dict__["held"]),
    "child": (lambda layer, x: setattr(layer.linear, "value", x), lambda layer: layer.linear.value),
    "weight": (
        lambda layer, x: setattr(layer.linear.weight, "_value", x),
        lambda layer: layer.linear.weight._value,
    ),
    "list": held_by(lambda x: [0, [x]], lambda held: held[1][0]),
    "tuple": held_by(lambda x: (x,), lambda held: held[0]),
    "dict": held_by(lambda x: {1: x}, lambda held: held[1]),
    "deque": held_by(lambda x: collections.deque([x]), lambda held: held[0]),
    "named tuple": held_by(Named, value_of),
    "object": held_by(Plain, value_of),
    "nested object": held_by(lambda x: Plain([Plain(x)]), lambda held: held.value[0].value),
    "object's slot": held_by(Slotted, value_of),
    "dataclass": held_by(Frozen, value_of),
    "namespace": held_by(lambda x: types.SimpleNamespace(value=x), value_of),
    "cell": held_by(lambda x: lambda: x, called),
    "default": held_by(lambda x: lambda value=x: value, called),
    "keyword default": held_by(lambda x: lambda *, value=x: value, called),
    "function's attribute": held_by(lambda x: with_attribute(lambda: None, x), value_of),
    "partial": held_by(lambda x: functools.partial(first, x), called),
    "method": held_by(lambda x: types.MethodType(value_of, Plain(x)), called),
}


def scaling(usual, odd, factor):
    return lambda: (usual, odd, lambda value, x: x * factor(value))


def either(usual, odd, test):
    return scaling(usual, odd, lambda value: 3 if test(value) else 1)


def named(name):
    def function():
        pass

    function.__name__ = name
    return function


def by_identity(make, test_for):
    """The odd value equals the others, and something outside the layer knows it."""

    def case():
        odd = make()
        return either(make, lambda: odd, test_for(odd))()

    return case


@torch.compiler.assume_constant_result
def is_large(tensor):
    return bool(tensor.sum() > 1)


# Each gives a maker of the usual value, one of the odd value, and what a layer does with either.
VALUES = {
    "number": scaling(lambda: 2.0, lambda: 3.0, first),
    "zero's sign": lambda: (lambda: 0.0, lambda: -0.0, lambda value, x: x.copysign(value) + 1),
    "number's type": either(lambda: 1, lambda: True, lambda value: isinstance(value, bool)),
    "none": either(Plain, lambda: None, lambda value: value is None),
    "text": either(lambda: "full", lambda: "local", lambda value: value.startswith("l")),
    "key's type": either(lambda: {1: 0}, lambda: {True: 0}, lambda value: [*value][0] is True),  # noqa: RUF015
    "set": either(lambda: {1}, lambda: {2}, lambda value: 2 in value),
    "range": scaling(lambda: range(1, 1), lambda: range(2, 2), lambda value: value.start),
    "class": either(lambda: int, lambda: float, lambda value: value is float),
    "missing attribute": either(
        Plain, lambda: Plain.__new__(Plain), lambda value: hasattr(value, "value")
    ),
    "function's name": either(
        lambda: named("relu"), lambda: named("gelu"), lambda value: value.__name__ == "gelu"
    ),
    "unguarded function": lambda: (
        lambda: checkpoint,
        lambda: lambda f, x, **_: f(x) * 2,
        lambda value, x: value(torch.sin, x, use_reentrant=False),
    ),
    "module's text": either(
        lambda: nn.Dropout(0.1), lambda: nn.Dropout(0.2), lambda value: "0.2" in str(value)
    ),
    "module's attributes": either(
        lambda: nn.Dropout(0.1),
        lambda: nn.Dropout(0.2),
        lambda value: any(type(x) is float and x > 0.15 for _, x in value.__dict__.items()),
    ),
    "tensor": scaling(lambda: torch.ones(WIDTH), lambda: torch.full((WIDTH,), 2.0), first),
    "tensor's base": either(
        lambda: torch.ones(1), lambda: torch.ones(2)[1:], lambda value: value._base is None
    ),
    "tensor's gradient": either(
        lambda: torch.ones(1),
        lambda: with_gradient(torch.ones(1)),
        lambda value: value.grad is None,
    ),
    "constant result": either(lambda: torch.ones(1), lambda: torch.full((1,), 2.0), is_large),
}


def with_gradient(tensor):
    tensor.grad = torch.ones_like(tensor)
    return tensor


def found_in(table):
    return lambda value: value in table


IDENTITY_TESTS = {
    "is": lambda odd: lambda value: value is odd,
    "key": lambda odd: found_in({odd: 0}),
    "member": lambda odd: found_in({odd}),
    "id": lambda odd: (lambda address: lambda value: id(value) == address)(id(odd)),
    "item": lambda odd: (lambda items: lambda value: any(value is x for x in items))([odd]),
}
IDENTITIES = {
    "object": Plain,
    "module": nn.Identity,
    "tensor": lambda: torch.ones(1),
    "function": lambda: named("same"),
    "list": list,
}
UNTRACEABLE = [("list", "key"), ("list", "member"), ("list", "id"), ("tensor", "member")]
VALUES |= {
    f"{kind} by {way}": by_identity(make, test_for)
    for kind, make in IDENTITIES.items()
    for way, test_for in IDENTITY_TESTS.items()
    if (kind, way) not in UNTRACEABLE
}


def build(place, value, odd_at, depth=3):
    """A model of equal layers, and a function that makes one of them differ."""
    (put, get), (usual, odd, apply) = PLACES[place], VALUES[value]()

    def use(layer, x):
        return apply(get(layer), x)

    model = Stack([Layer(use) for _ in range(depth)])
    for layer in model.layers:
        put(layer, usual())
    return model, lambda: put(model.layers[odd_at], odd())
