"""Layers share a trace only if no difference between them can reach it."""

import itertools
import random
import types

import pytest
import torch
from torch import nn

import firesteel
from tests.regions import near_equal
from tests.regions.near_equal import PLACES, VALUES, Plain
from tests.regions.support import WIDTH, Block, Graphs, Stack, check, rows, stack

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def generated(seed):
    """Every kind of value, and every kind of place at least once."""
    draw = random.Random(seed)
    places = itertools.cycle(draw.sample([*PLACES], len(PLACES)))
    return [(next(places), value, draw.randrange(3)) for value in VALUES]


def check_odd_layer(place, value, odd_at, backend, depth):
    model, change = near_equal.build(place, value, odd_at, depth)
    usual = model(rows())
    change()
    assert not torch.equal(model(rows()), usual)
    # Dynamo cannot list a module's attributes on torch 2.11.
    compiled = firesteel.compile(model, backend=backend, fullgraph=value != "module's attributes")
    torch.testing.assert_close(compiled(rows()), model(rows()))


@pytest.mark.parametrize(("place", "value", "odd_at"), generated(seed=0))
def test_one_layer_differs(place, value, odd_at):
    check_odd_layer(place, value, odd_at, "eager", depth=3)


@pytest.mark.slow
@pytest.mark.parametrize(("place", "value", "odd_at"), generated(seed=0))
def test_one_layer_differs_where_repeats_are_found_in_the_graph(place, value, odd_at, monkeypatch):
    monkeypatch.setattr("firesteel.regions.frame.Frame.group_of", lambda *_: None)
    firesteel.reset()
    check_odd_layer(place, value, odd_at + 1, "firesteel", depth=6)
    # These keep the graph whole, or break it.
    if value not in ("tensor's base", "module's attributes"):
        assert firesteel.stats().blocks > firesteel.stats().unique_blocks


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("slot", "unguarded function"),
        ("cell", "function's name"),
        ("object's slot", "module's text"),
        ("partial", "object by is"),
        ("nested object", "tensor by key"),
    ],
)
def test_equal_layers_share_until_one_comes_to_differ(place, value):
    model, change = near_equal.build(place, value, odd_at=1)
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    torch.testing.assert_close(compiled(rows()), model(rows()))
    assert graphs.count("tanh") == 1
    change()
    torch.testing.assert_close(compiled(rows()), model(rows()))


def test_layers_with_closures_over_themselves_share():
    def shift_of(block):
        return lambda: block.linear.bias

    model = stack(lambda block, x: block.linear(x) + block.shift())
    for layer in model.layers:
        layer.shift = shift_of(layer)
    graphs = Graphs()
    torch.testing.assert_close(firesteel.compile(model, backend=graphs)(rows()), model(rows()))
    assert graphs.count("tanh") == 1


def cell():
    held = 1.0

    def put(value):
        nonlocal held
        held = value

    return lambda: held, put


def nested(owner):
    outer = Plain([owner])
    return lambda: outer.value[0].value, lambda value: setattr(outer.value[0], "value", value)


def listed():
    held = [1.0]
    return lambda: held[0], lambda value: held.insert(0, value)


@pytest.mark.parametrize(
    "make",
    [cell, listed, lambda: nested(Plain(1.0)), lambda: nested(near_equal.Slotted(1.0))],
    ids=["cell", "list", "object", "slot"],
)
def test_the_model_makes_its_layers_differ_during_the_call(make):
    def loop(model, x):
        for at, layer in enumerate(model.layers):
            layer.put(at + 1.0)
        for layer in model.layers:
            x = layer(x)
        return x

    model = stack(lambda block, x: block.linear(x) * block.get(), loop, depth=3)
    for layer in model.layers:
        layer.get, layer.put = make()
    compiled = firesteel.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(rows()), model(rows()))


@pytest.mark.parametrize("part", ["linear", "linear.bias"])
def test_a_layer_is_given_a_part_of_one_layer(part):
    def part_of(block):
        return block.linear.bias if part == "linear.bias" else block.linear

    def loop(model, x):
        for layer in model.layers:
            x = layer(x, part_of(model.layers[1]))
        return x

    def body(block, x, given):
        return block.linear(x) + (1 if given is part_of(block) else 0)

    check(stack(body, loop, depth=3), rows())


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]], ids=["tensor", "list"])
def test_an_argument_that_one_call_finds_elsewhere_too(wrap):
    state = Plain()

    def loop(model, x):
        given = [wrap(x + at) for at in range(3)]
        state.value = given[1]
        return [layer(x, item) for layer, item in zip(model.layers, given)]

    def body(block, x, given):
        return block.linear(x) + (1 if given is state.value else 0)

    # Dynamo cannot compare lists by identity on torch 2.11.
    check(stack(body, loop, depth=3), rows(), fullgraph=False)


@pytest.mark.parametrize("is_own", [False, True], ids=["argument", "attribute"])
@pytest.mark.parametrize(
    "use", [lambda x, n: x * (2 if n.item() > 1 else 1), lambda x, n: x + x[n]], ids=["if", "index"]
)
def test_a_tensor_that_is_used_as_a_number(use, is_own):
    def loop(model, x, numbers):
        for layer, number in zip(model.layers, numbers):
            x = layer(x, None if is_own else number)
        return x

    def body(block, x, number):
        return use(block.linear(x), block.number if is_own else number)

    model, numbers = stack(body, loop, depth=3), [*map(torch.tensor, range(3))]
    for layer, number in zip(model.layers, numbers):
        layer.number = number.clone()
    check(model, rows(), numbers)


def test_an_outside_name_comes_to_mean_a_part_of_a_layer():
    chosen = types.SimpleNamespace(child=nn.Linear(WIDTH, WIDTH))
    model = stack(lambda block, x: block.linear(x) + (1 if block.linear is chosen.child else 0))
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    compiled(rows())
    assert graphs.count("tanh") == 1
    chosen.child = model.layers[2].linear
    torch.testing.assert_close(compiled(rows()), model(rows()))


def test_layers_of_two_classes_are_traced_again_after_a_change():
    class Other(Block):
        pass

    def scaled(block, x):
        return block.linear(x) * block.scale

    model = Stack([cls(scaled, scale=2) for cls in (Block, Block, Other, Other)])
    compiled = firesteel.compile(model, backend="eager", fullgraph=True)
    compiled(rows())
    model.layers[1].scale = 3
    torch.testing.assert_close(compiled(rows()), model(rows()))


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_in_the_layer_check_reaches_the_caller(interrupt, monkeypatch):
    def interrupted(*_):
        raise interrupt

    model, graphs = stack(), Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    compiled(rows())
    with monkeypatch.context() as patched, pytest.raises(interrupt):
        patched.setattr(nn.Parameter, "is_neg", interrupted)
        compiled(rows())
    torch.testing.assert_close(compiled(rows()), model(rows()))
    assert graphs.count("tanh") == 1
