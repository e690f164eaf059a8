import pytest
import torch
from torch import fx, nn

from firesteel.graph.patterns import follows_module


class OwnLinear(nn.Linear):
    pass


def graph_with(module, build):
    graph = fx.Graph()
    node = build(graph, graph.call_module("0", (graph.placeholder("x"),)))
    return fx.GraphModule(nn.Sequential(module), graph), node


@pytest.mark.parametrize(
    ("build", "target", "matches"),
    [
        (lambda g, y: g.call_function(torch.relu, (y,)), torch.relu, True),
        (lambda g, y: g.call_method("relu", (y,)), "relu", True),
        (lambda g, y: g.call_function(torch.tanh, (y,)), torch.relu, False),
        (lambda g, y: g.call_function(torch.relu, (), {"input": y}), torch.relu, False),
        (lambda g, y: g.call_function(torch.add, (1, y)), torch.add, False),
        (lambda g, y: g.call_function(torch.relu, y.args), torch.relu, False),
        (lambda g, y: g.call_module("0", (y,)), "0", False),
        (lambda g, y: g.call_method("add", (y, g.call_method("neg", (y,)))), "add", False),
    ],
)
def test_a_module_followed_by_a_call(build, target, matches):
    _gm, node = graph_with(nn.Linear(1, 1), build)
    assert follows_module(node, nn.Linear, target) == matches


def test_a_subclass_does_not_match():
    _gm, node = graph_with(OwnLinear(1, 1), lambda g, y: g.call_method("relu", (y,)))
    assert follows_module(node, OwnLinear, "relu") and not follows_module(node, nn.Linear, "relu")
