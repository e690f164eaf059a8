import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import firesteel
from firesteel import pipeline
from firesteel.graph.freezing import packing
from firesteel.runtime import pages, stamps
from firesteel.runtime.prologue import Recipe
from tests.support import assert_same, compiled, compiled_for_threads, recorded_results


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def folded(monkeypatch):
    """The results of each recipe that has been computed."""
    return recorded_results(monkeypatch, Recipe, "compute")


@pytest.fixture
def programs(monkeypatch):
    return recorded_results(monkeypatch, pipeline, "compile_graph")


def frozen(model, **options):
    return compiled(model, freeze=True, **options)


def check(ours, model, *args):
    assert_same([ours(*args)], [model(*args)], atol=1e-4, rtol=1e-4)


def ops_of(programs):
    return [op for program in programs for op, _ in program.nodes.values()]


def with_statistics(*layers):
    model = nn.Sequential(*layers).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.uniform_(0.5, 2) if "var" in name else tensor.normal_()
    return model


class Gated(nn.Module):
    def __init__(self, width=8, bias=True):
        super().__init__()
        self.gate, self.up = nn.Linear(width, width, bias), nn.Linear(width, width, bias)
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x + self.gate(x).sigmoid() * self.up(x) * (1 + self.gain.tanh())


class Function(nn.Module):
    """Calls `body(self, x)`, and has a parameter `w` and a buffer `b`."""

    def __init__(self, body):
        super().__init__()
        self.body, self.w = body, nn.Parameter(torch.randn(4, 4))
        self.register_buffer("b", torch.randn(4, 4))

    def forward(self, x):
        return self.body(self, x)


LAYERS = {
    "convolution": lambda: (nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6), (2, 4, 6, 6)),
    "grouped": lambda: (nn.Conv1d(4, 6, 3, groups=2), nn.BatchNorm1d(6, affine=False), (2, 4, 6)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 4, 2), nn.BatchNorm2d(4), (2, 4, 3, 3)),
    "linear": lambda: (nn.Linear(4, 4), nn.BatchNorm1d(4), (3, 4)),
    "linear without bias": lambda: (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), (3, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_batch_norm_is_folded(name, programs):
    *layers, shape = LAYERS[name]()
    model = with_statistics(*layers, nn.ReLU())
    check(frozen(model), model, torch.randn(shape))
    assert not any("batch_norm" in op for op in ops_of(programs))


def test_folded_layers_are_joined_too():
    first, second = (with_statistics(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))

    def forward(x):
        return first(x) * second(x)

    check(frozen(forward), forward, torch.randn(3, 4))
    assert firesteel.stats().library_ops == {"aten.addmm.default": 1}


def test_batch_norm_stays_where_folding_would_be_wrong(programs):
    model = with_statistics(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Linear(4, 4))
    convolution, norm, linear = model

    def forward(x):
        used_twice = convolution(x)
        # The linear layer works on the last dim, and the norm on the second.
        return norm(used_twice) + used_twice + norm(linear(x))

    check(frozen(forward), forward, torch.randn(2, 4, 4))
    assert any("batch_norm" in op for op in ops_of(programs))


def test_matmuls_of_one_input_are_joined_and_keep_their_strides():
    layers = nn.ModuleList(nn.Linear(8, width) for width in (4, 6, 2))

    def forward(x):
        query, key, value = (layer(x) for layer in layers)
        return query.view(-1).sin(), key, value.transpose(0, 1)

    ours = frozen(forward, dynamic=True)
    for x in (torch.randn(2, 3, 8), torch.randn(5, 4, 8)):
        assert_same(ours(x), forward(x))
    assert sum(firesteel.stats().library_ops.values()) == 1


def test_wide_matmuls_keep_their_own_weights_where_checks_are_slow(folded, monkeypatch):
    monkeypatch.setattr(pages, "can_watch", lambda: False)
    model = Gated(16)
    check(frozen(model), model, torch.randn(3, 16))
    assert [[x.shape for x in results] for results in folded] == [[(16,)]]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_convolutions_take_packed_weights_at_any_size(folded):
    model = with_statistics(
        *(nn.Conv2d(3, 8, 3, stride=(2, 1)), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, (3, 2), padding=(1, 2), dilation=2, groups=2, bias=False), nn.ReLU()),
    )
    ours = frozen(model, dynamic=True)
    for x in (torch.randn(2, 3, 12, 13), torch.randn(4, 3, 15, 9)):
        x[0, 0, 0, 0] = torch.nan
        check(ours, model, x)
    assert [sum(x.is_mkldnn for x in results) for results in folded] == [1, 1]


def test_a_weight_is_transposed_once(folded):
    model = Function(lambda m, x: x @ m.w)
    check(frozen(model), model, torch.randn(3, 4))
    assert [[x.stride() for x in results] for results in folded] == [[(1, 4)]]


def test_work_on_weights_alone_is_done_once(folded, programs):
    def body(m, x):
        table = (m.w.softmax(0) @ m.b * torch.tensor(2.0) + torch.arange(4)).sort().values
        return x * table.t()[1:]

    model = Function(body)
    ours = frozen(model)
    for _ in range(3):
        check(ours, model, torch.randn(3, 4))
    assert len(folded) == 1
    assert ops_of(programs) == ["aten.mul.Tensor"]


def test_random_numbers_are_drawn_anew():
    ours, x = frozen(Function(lambda m, x: x + (m.w + torch.rand_like(m.w)).exp())), torch.ones(4)
    assert not torch.equal(ours(x), ours(x))


def test_dequantised_weights_are_not_kept(folded):
    model = Function(lambda m, x: (x * m.b.float()).sum(1))
    model.b = torch.randint(-9, 9, (1100, 1024), dtype=torch.int8)
    check(frozen(model), model, torch.ones(1024))
    assert not folded


@pytest.mark.parametrize("entry", ["torch.compile", "firesteel.compile"])
def test_layers_share_a_block_and_a_cache_entry_but_no_weights(entry, folded):
    def stack():
        blocks = [nn.Sequential(Gated(), nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(4)]
        return with_statistics(*blocks)

    def run(model):
        torch.compiler.reset()
        firesteel.reset()
        folded.clear()
        by_regions = entry == "firesteel.compile"
        ours = firesteel.compile(model, options={"freeze": True}) if by_regions else frozen(model)
        for _ in range(2):
            check(ours, model, torch.randn(3, 8))
        # In each layer: the joined weights, the joined biases, the gain and the norm.
        assert len(folded) == 4 * 4
        return firesteel.stats()

    assert run(stack()).unique_blocks == 1
    warm = run(stack())
    assert (warm.cache_hits, warm.cache_misses) == (1, 0)


def step_fused(model):
    weight = model[0].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, 5] = 1
    torch.optim.SGD([weight], lr=1, fused=True).step()


def step_compiled(model):
    compiled(lambda weight: weight[0, 5].sub_(1) * 2)(model[0].weight)


def recalibrate(model):
    model.train()(torch.randn(16, WIDTH) * 3)
    model.eval()


def wide_model():
    return with_statistics(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))


WIDTH = 136
CHANGES = [
    lambda m: m.load_state_dict(wide_model().state_dict()),
    lambda m: m.load_state_dict(wide_model().state_dict(), assign=True),
    lambda m: m[0].weight[0, 5].add_(1),
    lambda m: setattr(m[0].weight, "data", torch.randn(WIDTH, WIDTH) / 8),
    lambda m: m[0].weight.data.mul_(2),
    lambda m: m[0].weight.data[70, 5].add_(5),
    lambda m: m[1].bias.data[3].add_(1),
    step_fused,
    step_compiled,
    recalibrate,
]


def test_changed_weights_are_seen():
    model, x = wide_model(), torch.randn(3, WIDTH)
    assert model[0].weight.nbytes > 2 * stamps.WATCHED_FROM_BYTES
    ours = frozen(model)
    for change in CHANGES:
        before = ours(x)
        change(model)
        assert not torch.allclose(model(x), before, atol=1e-3)
        check(ours, model, x)


def updates(m, x):
    before = m.b.exp() * x
    m.b.add_(1)
    return before + m.b.cos()


def reassigns(m, x):
    m.b = (m.b * 0.5).sin() + m.w
    return x * m.b.exp()


def updates_in_another_graph(m, x):
    result = x * m.b.exp()
    torch._dynamo.graph_break()
    m.b[0] += x[0]
    return result


@pytest.mark.parametrize("body", [updates, reassigns, updates_in_another_graph])
def test_state_that_forward_changes_is_never_stale(body):
    model = Function(body)
    ours = torch.compile(copy.deepcopy(model), backend="firesteel", options={"freeze": True})
    for _ in range(3):
        check(ours, model, torch.randn(4, 4))


def test_outputs_belong_to_the_caller():
    model = Function(lambda m, x: (m.w.exp().sin()[1:], m.w.exp(), x + m.w.exp().sin(), m.b.t()))
    ours, x = frozen(model), torch.randn(4)
    for result in ours(x)[:3]:
        result.zero_()
    assert_same(ours(x), model(x))


def test_instances_of_a_module_keep_their_own_weights(folded):
    forward, x = frozen(lambda model, x: model(x)), torch.randn(3, 8)
    models = [Gated(bias=False), Gated(bias=False)]
    for model in models * 2:
        assert_same([forward(model, x)], [model(x)])
    assert (firesteel.stats().graphs, len(folded)) == (1, 4)


def test_graphs_for_other_sizes_share_what_was_folded(folded):
    model = Gated(bias=False)
    ours = frozen(model)
    for rows in (2, 3):
        check(ours, model, torch.randn(rows, 8))
    assert (firesteel.stats().graphs, len(folded)) == (2, 2)


def test_folded_weights_are_freed_with_their_model(folded):
    forward, x = frozen(lambda model, x: model(x)), torch.randn(3, 8)
    first, second = Gated(), Gated()
    forward(first, x)
    folded.clear()
    forward(second, x)
    kept = [weakref.ref(tensor) for results in folded for tensor in results]
    folded.clear()
    assert len(kept) == 3 and all(tensor() is not None for tensor in kept)
    del second
    gc.collect()
    assert all(tensor() is None for tensor in kept)


def test_with_gradients_nothing_is_frozen(folded):
    model, x = Gated(), torch.randn(3, 8)
    with torch.enable_grad():
        results = [forward(x).sum() for forward in (frozen(model), model)]
        got, want = (torch.autograd.grad(result, [*model.parameters()]) for result in results)
    torch.testing.assert_close(got, want)
    assert not folded


def test_weights_made_in_inference_mode_are_frozen_and_their_changes_seen(folded):
    x = torch.randn(3, 8)
    with torch.inference_mode():
        model = Gated()
        ours = frozen(model)
        check(ours, model, x)
        count = len(folded)
        check(ours, model, x)
        assert len(folded) == count > 0
        model.up.weight.add_(1)
        check(ours, model, x)


def test_threads_may_fold_at_once():
    forward, x = compiled_for_threads(lambda model, x: model(x), freeze=True), torch.randn(3, 8)
    forward(Gated(), x)
    models, results = [Gated() for _ in range(20)], []

    def work():
        with torch.no_grad():
            results.append([forward(model, x) for model in models])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [[model(x) for model in models]] * 4)


def test_a_large_matrix_is_not_held_twice(folded, monkeypatch):
    monkeypatch.setattr(packing, "LARGEST_MATRIX_BYTES", 64 * 64 * 4 - 1)
    model = nn.Linear(64, 64)
    check(frozen(model), model, torch.randn(32, 64))
    assert not folded
