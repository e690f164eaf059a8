import copy

import torch
from torch import nn
from torch.utils import _pytree

import firesteel

WIDTH = 4


class Graphs:
    """A backend that keeps the graphs it is given."""

    def __init__(self, backend="eager"):
        self.backend = torch._dynamo.lookup_backend(backend)
        self.graphs = []

    def __call__(self, gm, examples):
        self.graphs.append(gm)
        return self.backend(gm, examples)

    def count(self, name):
        """How often Dynamo traced the op."""
        modules = [m for gm in self.graphs for m in gm.modules() if hasattr(m, "graph")]
        calls = [n.target for m in modules for n in m.graph.nodes if n.op.startswith("call")]
        return sum(getattr(target, "__name__", target) == name for target in calls)


class Block(nn.Module):
    """Calls `body(self, *args)` and then one `tanh`, which counts its traces."""

    def __init__(self, body=None, **attributes):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.body = body or plain
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return torch.tanh(self.body(self, *args, **kwargs))


def plain(block, x):
    return block.linear(x)


def chain(stack, x):
    x = x.sin()
    for layer in stack.layers:
        x = layer(x)
    return x.cos()


class Stack(nn.Module):
    def __init__(self, layers, loop=chain):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.loop = loop

    def forward(self, *args, **kwargs):
        return self.loop(self, *args, **kwargs)


def stack(body=None, loop=chain, depth=4, **attributes):
    torch.manual_seed(0)
    return Stack([Block(body, **copy.deepcopy(attributes)) for _ in range(depth)], loop)


def rows(count=3):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))


def tensors_in(result):
    return [leaf for leaf in _pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def assert_same_step(compiled, reference, *args, **kwargs):
    """Results, gradients and state, from two models that start out equal."""
    seen = []
    for model in (compiled, reference):
        torch.manual_seed(1)
        model.zero_grad()
        results = tensors_in(model(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
        if differentiable := [result for result in results if result.requires_grad]:
            sum(result.float().square().mean() for result in differentiable).backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        seen.append((results, gradients, model.state_dict()))
    assert seen[0][0]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


def check(model, *args, backend="eager", calls=1, fullgraph=True, dynamic=None, **kwargs):
    """Compare with eager, and return the graphs that were compiled."""
    reference = copy.deepcopy(model)
    graphs = Graphs(backend)
    compiled = firesteel.compile(model, backend=graphs, fullgraph=fullgraph, dynamic=dynamic)
    for _ in range(calls):
        assert_same_step(compiled, reference, *args, **kwargs)
    return graphs
