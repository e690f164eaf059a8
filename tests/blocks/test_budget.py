"""`memory_budget` bounds what a call keeps for backward, and changes no result."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.aot import bits
from firesteel.context.options import Options
from firesteel.graph.losses import chunks

WIDTH = 16


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), dropout
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), self.dropout))


class Stack(nn.Module):
    def __init__(self, depth=4, dropout=0.0, call=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.call = nn.ModuleList(Layer(dropout) for _ in range(depth)), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x.square().mean()


def with_backend(model, dynamic=False, **options):
    return torch.compile(model, backend="firesteel", dynamic=dynamic, options=options)


def with_layers(model, dynamic=False, **options):
    return firesteel.compile(model, dynamic=dynamic, options=options)


def step(call, model, *inputs):
    """Give the bytes that the call keeps, its result and gradients, and the generator's state."""
    held = {
        x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers(), *inputs)
    }
    sizes = {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = call(*inputs)
    gradients = torch.autograd.grad(loss, [*model.parameters()])
    kept = sum(size for address, size in sizes.items() if address not in held)
    return kept, (loss, gradients, torch.get_rng_state())


def tokens(count=32):
    return torch.linspace(-2, 2, count * WIDTH).view(count, WIDTH).sin()


def least_named_by(call, *inputs):
    with pytest.raises(Exception, match="cannot meet a memory_budget") as raised:
        call(*inputs)
    return int(re.search(r"backward is ([\d,]+) bytes", str(raised.value))[1].replace(",", ""))


@pytest.mark.parametrize(
    "way_in, settings",
    [
        (with_backend, {}),
        (with_layers, {}),
        pytest.param(with_backend, {"reuse_blocks": False}, marks=pytest.mark.slow),
        pytest.param(with_layers, {"target": "triton"}, marks=pytest.mark.slow),
        pytest.param(with_layers, {"eager_random": True}, marks=pytest.mark.slow),
    ],
)
def test_a_budget_is_met_with_the_same_random_numbers(monkeypatch, way_in, settings):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(bits, "FEWEST_ELEMENTS", 1)
    model, x = Stack(dropout=0.3), tokens()
    usual, expected = step(way_in(model, **settings), model, x)
    least = least_named_by(way_in(model, memory_budget="1 B", **settings), x)
    assert least < usual / 4
    for budget, limit in ((0.6, 0.6 * usual), (least, least)):
        kept, results = step(way_in(model, memory_budget=budget, **settings), model, x)
        assert 0.85 * limit <= kept <= limit
        torch.testing.assert_close(results, expected)
    assert least_named_by(way_in(model, memory_budget=least - 1, **settings), x) == least


def test_only_as_many_layers_recompute_as_must():
    model, x = Stack(depth=12), tokens()
    usual, expected = step(with_layers(model, target="interpreter"), model, x)
    firesteel.reset()
    kept, results = step(with_layers(model, memory_budget=0.9, target="interpreter"), model, x)
    assert 0.85 * usual < kept <= 0.9 * usual
    assert firesteel.stats().unique_blocks <= 4
    torch.testing.assert_close(results, expected)


def test_a_second_compile_finds_every_block_on_disk():
    model, x, counts = Stack(), tokens(), []
    for _ in range(2):
        torch.compiler.reset()
        firesteel.reset()
        kept, _ = step(with_backend(model, memory_budget="20kB", target="interpreter"), model, x)
        counts.append((kept, firesteel.stats().cache_misses))
    assert counts[0][0] == counts[1][0] <= 20_000 and counts[0][1] > counts[1][1] == 0


@pytest.mark.slow
def test_a_budget_holds_as_sizes_grow():
    model = Stack()
    call = with_layers(model, dynamic=True, memory_budget=60_000)
    graphs = []
    for count in (18, 19, 48, 50, 150, 20):
        kept, results = step(call, model, tokens(count))
        assert kept <= 60_000
        torch.testing.assert_close(results, step(model, model, tokens(count))[1])
        graphs.append(firesteel.stats().graphs)
    assert graphs == [1, 1, 2, 2, 3, 3]


def test_a_checkpoint_of_the_users_stays():
    model = Stack(2, 0.3, lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    usual, expected = step(with_backend(model), model, tokens())
    kept, results = step(with_backend(model, memory_budget=1.0), model, tokens())
    assert kept == usual
    torch.testing.assert_close(results, expected)


@pytest.mark.slow
def test_running_statistics_are_updated_once():
    def build():
        torch.manual_seed(0)
        layers = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(3)]
        return nn.Sequential(*(layer for group in layers for layer in group))

    ours, eager, x = build(), build(), torch.randn(2, 4, 9, 9)
    call = with_backend(lambda x: ours(x).square().mean(), memory_budget=0.7)
    results = step(call, ours, x)[1], step(lambda x: eager(x).square().mean(), eager, x)[1]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())


def test_an_input_that_changes_before_backward_is_an_error():
    layer, x = Layer(0.0), tokens()
    loss = with_backend(lambda x: layer(x + 1).sum(), memory_budget=0, target="interpreter")(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_heads_early_gradients_give_way(monkeypatch):
    monkeypatch.setattr(chunks, "FEWEST_LOGITS", 1)
    head, x, labels = nn.Linear(WIDTH, 600), tokens(260), torch.arange(260)

    def loss(x, labels):
        return F.cross_entropy(head(x), labels)

    kept, results = step(with_backend(loss, memory_budget=0.5), head, x, labels)
    assert kept < head.weight.nbytes / 2 < step(with_backend(loss), head, x, labels)[0]
    torch.testing.assert_close(results, step(loss, head, x, labels)[1])


def test_a_graph_break_is_pointed_out(caplog):
    def broken(x):
        y = x.sin().sin()
        torch._dynamo.graph_break()
        return y.sum()

    with caplog.at_level(logging.WARNING, "firesteel"):
        with_backend(broken, memory_budget="1MB")(torch.ones(3, requires_grad=True))
    assert "each graph gets the whole memory_budget" in caplog.text


@pytest.mark.parametrize(
    "given, parsed",
    [("6GB", 6 * 10**9), ("1.5 gib", 3 << 29), ("10B", 10), (6e9, 6 * 10**9), (1, 1), (0.5, 0.5)],
)
def test_the_forms_of_a_budget(given, parsed):
    budget = Options.parse(None, {"memory_budget": given}).memory_budget
    assert (type(budget), budget) == (type(parsed), parsed)


@pytest.mark.parametrize(
    "given", ["6", "GB", "-1GB", -1, 0.0, 1.5, True, float("nan"), float("inf")]
)
def test_what_is_no_budget(given):
    with pytest.raises(ValueError, match="memory_budget is a size"):
        Options.parse(None, {"memory_budget": given})
