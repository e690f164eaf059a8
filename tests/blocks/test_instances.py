"""Which repeats are found, and what is recorded of each. Nothing is compiled here."""

import pickle
import types

import pytest
import torch
from torch import nn

from firesteel import aot, driver
from firesteel.blocks.instances import difference
from firesteel.context.options import Options
from firesteel.context.session import Session
from tests.blocks.layers import inputs, layer, stack


@pytest.fixture
def instances(monkeypatch):
    class Block:
        direct = None
        gradient_placements = ()

        def __init__(self, gm):
            self.call = self.gm = gm

        def admits(self, example_inputs):
            return True

    def instances(model, *args):
        found = []

        def backend(gm, example_inputs):
            observer = types.SimpleNamespace(cut=found.extend, watcher=lambda place: place)
            return driver.compile_call(gm, example_inputs, Options(), Session(observer=observer))[0]

        got = torch.compile(model, backend=backend, fullgraph=True)(*args)
        torch.testing.assert_close(got, model(*args), rtol=0, atol=0)
        instances.graphs = [block.gm for _, block in found]
        return [instance for instance, _ in found]

    monkeypatch.setattr(aot, "start_block", lambda gm, *_: aot.ready(Block(gm)))
    return instances


def numbers(instances):
    return "".join(str(instance.block) for instance in instances)


def other_layer(x, weight):
    return (x @ weight).relu().matmul(weight).softmax(-1) - x


def following(pattern):
    def model(x, weights):
        for letter, weight in zip(pattern, weights):
            x = (layer if letter == "a" else other_layer)(x, weight)
        return x

    return model


@pytest.mark.parametrize(
    "pattern, expected",
    [("aaaa", "0000"), ("abababab", "0000"), ("aaaabbbb", "00001111"), ("abaaab", "010001")],
)
def test_patterns_of_layers(instances, pattern, expected):
    assert numbers(instances(following(pattern), *inputs(len(pattern)))) == expected


def test_light_layers_are_grouped(instances):
    assert numbers(instances(stack(lambda x, w: (x @ w).relu()), *inputs(8))) == "0000"


def test_a_short_chain_that_would_fuse_is_left_whole(instances):
    assert numbers(instances(stack(lambda x, w: (x * w[0]).sin() + 1), *inputs(12))) == "0"


def test_the_cut_falls_where_one_tensor_crosses(instances):
    def model(x, weights):
        x = stack()(x, weights)
        return torch.nn.functional.linear(x, weights[0]).tanh()

    found = instances(model, *inputs(6))
    assert numbers(found) == "0000001"
    assert all(len(instance.outputs) == 1 for instance in found)


class Layer(nn.Module):
    def __init__(self, scale=0.5):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(4, 8), nn.Linear(8, 4), scale

    def forward(self, x):
        return x + self.down(self.up(x).relu()) * self.scale


def test_each_instance_knows_its_module_and_its_lines(instances):
    model = nn.Sequential(nn.Tanh(), *(Layer() for _ in range(4)))
    found = instances(lambda x: model(x), torch.ones(2, 4, requires_grad=True))
    assert [instance.module[-1] for instance in found] == list("01234")
    assert found[3].operations[0].module.endswith("3.up")
    assert "self.down(self.up(x).relu())" in found[3].operations[1].stack_trace
    assert pickle.loads(pickle.dumps(found)) == found
    calls = [node for node in instances.graphs[1].graph.nodes if node.op.startswith("call")]
    assert all("self.down(" in node.meta["stack_trace"] for node in calls)


def test_the_difference_between_near_equal_blocks_is_named(instances):
    model = nn.Sequential(*(Layer(0.25 if index == 3 else 0.5) for index in range(10)))
    model[7].up.weight.requires_grad_(False)
    found = instances(lambda x: model(x), torch.ones(2, 4, requires_grad=True))
    assert numbers(found) == "0001000200"
    assert difference(found[0], found[1]) is None
    constant = difference(found[0], found[3])
    assert "mul(_, 0.5)" in constant and "mul(_, 0.25)" in constant and __file__ in constant
    frozen = difference(found[0], found[7])
    assert frozen.count("up_parameters_weight") == 2 and frozen.count("requires_grad") == 1
