"""A compiled model's other methods run compiled modules, and see the model as it is."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import firesteel
from tests.regions.support import WIDTH, Block, Graphs, rows, stack


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = stack(), stack(depth=3)
        self.noisy = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.5), nn.GELU())

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, z, scale=2):
        return self.decoder(z) * scale

    def features(self, x):
        for layer in self.encoder.layers:
            x = layer(x)
        return x

    def stream(self, z):
        while z is not None:
            z = yield self.decoder(z)
        return "done"

    def run(self, function):
        return function(self)


class Adapter(nn.Module):
    """Passes on the methods of the model that it holds."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)

    def forward(self, x):
        return self.inner(x)


def watched(model, backend="eager"):
    """The compiled model, its graphs, and a list that grows whenever one of them runs."""
    graphs, runs = Graphs(backend), []

    def counting(gm, examples):
        run = graphs(gm, examples)
        return lambda *args: (runs.append(gm), run(*args))[1]

    return firesteel.compile(model, backend=counting, fullgraph=True), graphs, runs


@pytest.mark.parametrize("wrap", [lambda model: model, Adapter], ids=["own", "lent"])
@pytest.mark.parametrize("method", ["decode", "features"])
@torch.no_grad()
def test_a_method_traces_one_layer_and_the_original_stays_eager(method, wrap):
    model = wrap(Codec())
    attributes = [dict(vars(module)) for module in model.modules()]
    compiled, graphs, runs = watched(model)
    for _ in range(2):
        got = getattr(compiled, method)(rows())
    assert graphs.count("tanh") == 1 and runs
    runs.clear()
    assert_close(got, getattr(model, method)(rows()))
    assert not runs and attributes == [vars(module) for module in model.modules()]


def test_gradients_match():
    model = Codec()
    reference = copy.deepcopy(model)
    for each in (firesteel.compile(model), reference):
        each.decode(rows(), scale=3).square().sum().backward()
    assert firesteel.stats().kernels
    assert_close(*([weight.grad for weight in m.decoder.parameters()] for m in (model, reference)))


def test_a_method_sees_the_very_modules_and_looks_like_the_original():
    model = Codec()
    compiled = firesteel.compile(model)
    assert compiled.run(lambda self: self.decoder) is model.decoder
    assert type(compiled).decode is Codec.decode and compiled.decode == compiled.decode
    assert inspect.signature(compiled.decode) == inspect.signature(model.decode)
    assert_close(pickle.loads(pickle.dumps(compiled.decode))(rows()), model.decode(rows()))
    compiled.decode = len
    assert model.decode is len and compiled.decode is len


@torch.no_grad()
def test_hooks_and_replaced_modules_count():
    model = Codec()
    compiled, _, _ = watched(model)
    before, seen = compiled.decode(rows()), []
    with model.decoder.register_forward_hook(lambda m, _, y: (seen.append(m), y + 1)[1]):
        assert_close(compiled.decode(rows()), before + 2)
    assert seen == [model.decoder]
    assert_close(compiled.decode(rows()), before)
    model.decoder = Block()
    assert_close(compiled.decode(rows()), model.decode(rows()))


@torch.no_grad()
def test_other_threads_and_later_calls_are_not_diverted():
    model = Codec()
    compiled, _, runs = watched(model)

    def elsewhere(self):
        thread = threading.Thread(target=model.decode, args=(rows(),))
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        compiled.run(elsewhere)
    model.decode(rows())
    assert not runs


@torch.no_grad()
def test_a_generator_is_compiled_and_its_caller_is_not():
    model = Codec()
    compiled, _, runs = watched(model)
    steps = compiled.stream(rows())
    first = next(steps)
    count = len(runs)
    assert_close([first, steps.send(first)], [model.decoder(rows()), model.decoder(first)])
    assert len(runs) == 2 * count > 0
    with pytest.raises(StopIteration, match="done"):
        next(steps)


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(reentrant, backward_inside):
    def step(self):
        loss = checkpoint(self.noisy, x, use_reentrant=reentrant).sum()
        return torch.autograd.backward(loss) if backward_inside else loss

    model, gradients = Codec(), []
    for each in (firesteel.compile(model), model):
        x = rows(16).requires_grad_()
        torch.manual_seed(0)
        if (loss := each.run(step)) is not None:
            loss.backward()
        gradients.append(x.grad)
    assert_close(*gradients)


def dual(self):
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(rows(), rows())
        return torch.autograd.forward_ad.unpack_dual(self.decoder(x)).tangent


@pytest.mark.parametrize(
    "function",
    [
        lambda self: torch.vmap(self.decoder)(rows()),
        lambda self: torch.fx.symbolic_trace(self.decoder)(rows()),
        dual,
    ],
    ids=["vmap", "fx", "dual"],
)
def test_a_method_may_transform_a_module(function):
    model = Codec()
    model.decoder = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    assert_close(firesteel.compile(model).run(function), model.run(function))


@pytest.mark.parametrize("wrap", [lambda model: model, Adapter], ids=["own", "lent"])
@torch.no_grad()
def test_a_method_can_be_traced_into_another_graph(wrap):
    model = wrap(Codec())
    model.run(lambda self: self.decoder.register_forward_hook(lambda _, __, y: y + 1))
    compiled, graphs = firesteel.compile(model), Graphs()
    outer = torch.compile(lambda x: compiled.decode(x) + 1, backend=graphs, fullgraph=True)
    assert_close(outer(rows()), model.decode(rows()) + 1)
    assert graphs.count("tanh") == 3 and not firesteel.stats().graphs


@torch.no_grad()
def test_a_graph_break_in_a_part_is_survived():
    def broken(block, x):
        torch._dynamo.graph_break()
        return block.linear(x)

    model, graphs = Codec(), Graphs()
    model.decoder = stack(broken)
    assert_close(firesteel.compile(model, backend=graphs).decode(rows()), model.decode(rows()))
    assert graphs.count("tanh") == 1
