"""`mode="reduce-overhead"`, against a stand-in for CUDA graphs and, if there is one, on a GPU."""

import copy
import inspect
import logging

import pytest
import torch
from torch import nn

import firesteel
from firesteel import pipeline
from firesteel._compat.gpu import cuda_graphs
from firesteel.runtime import replay
from tests.runtime.fake_graphs import FakeGraphs
from tests.support import assert_same

DEPTH = 4


@pytest.fixture
def fake(monkeypatch):
    return FakeGraphs(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        FakeGraphs(monkeypatch)
    return request.param


@pytest.fixture
def replays(device, monkeypatch):
    """The recording that each replay ran."""
    seen, run = [], replay.Recording.replay
    monkeypatch.setattr(replay.Recording, "replay", lambda r, args: seen.append(r) or run(r, args))
    return seen


def compiled(function, **settings):
    return torch.compile(function, backend="firesteel", mode="reduce-overhead", **settings)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Remembering(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, 8))

    def forward(self, x):
        self.total.add_(x)
        return super().forward(self.total.tanh())


def stack(device, layer=Layer):
    torch.manual_seed(0)
    return nn.Sequential(*[layer() for _ in range(DEPTH)]).to(device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_one_graph_and_old_results_stay(device, replays, mode):
    model = stack(device)
    ours, inputs = compiled(model), torch.randn(5, 3, 8, device=device).unbind()
    with mode():
        torch.testing.assert_close([ours(x) for x in inputs], [model(x) for x in inputs])
    assert firesteel.stats().unique_blocks < firesteel.stats().blocks
    assert len(replays) == 4 and len(set(replays)) == 1


def test_weights_that_change_or_move_are_seen(device, replays):
    model, x = stack(device), torch.randn(3, 8, device=device)
    ours, weight = compiled(model), model[2].up.weight
    with torch.no_grad():
        for step in range(6):
            weight.mul_(2)
            if step == 3:
                weight.data = -weight.data
            torch.testing.assert_close(ours(x), model(x))
    assert replays[-1] is not replays[0]


def test_state_is_updated_in_place_once_a_call(device, replays):
    model = stack(device, Remembering)
    twin, ours = copy.deepcopy(model), compiled(model)
    with torch.no_grad():
        for x in torch.randn(4, 3, 8, device=device):
            version = model[1].total._version
            torch.testing.assert_close(ours(x), twin(x))
            assert model[1].total._version > version
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(replays) == 3


def assert_same_gradients(model, twin):
    gradients = [[parameter.grad for parameter in each.parameters()] for each in (model, twin)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("way_in", [compiled, firesteel.compile])
def test_training_replays_with_several_forwards_pending(device, replays, way_in):
    model = stack(device)
    twin = copy.deepcopy(model)
    ours = way_in(model) if way_in is compiled else way_in(model, mode="reduce-overhead")
    for batches in torch.randn(4, 2, 3, 8, device=device):
        replays.clear()
        for run, owner in ((ours, model), (twin, twin)):
            first, second = (run(x).square().mean() for x in batches)
            first.backward(retain_graph=True)
            (first + second).backward()
            torch.optim.SGD(owner.parameters(), 0.01).step()
        assert_same_gradients(model, twin)
    assert len(replays) == 5


def test_a_training_loop_is_two_graphs_and_updates_its_buffers(device, replays):
    layers = [layer for _ in range(DEPTH) for layer in (Layer(), nn.BatchNorm1d(8))]
    model = nn.Sequential(*layers).to(device)
    twin, ours, results = copy.deepcopy(model), compiled(model), ([], [])
    for x in torch.randn(5, 16, 8, device=device):
        for run, kept in zip((ours, twin), results):
            kept.append(run(x))
            kept[-1].sin().sum().backward()  # Gradients accumulate.
    loose = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(*results, **loose)
    for a, b in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(a.grad, b.grad, **loose)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **loose)
    assert len(replays) == 8 and len(set(replays)) == 2


def test_a_replayed_backward_leaves_out_an_unused_output(device, replays):
    def heads(model, x):
        x = model[0](x)
        return model[1](x), (model[2](x) * 0).sqrt()

    model, x = stack(device), torch.randn(3, 8, device=device)
    twin, ours = copy.deepcopy(model), compiled(heads)
    for _ in range(3):
        for run, owner in ((ours, model), (heads, twin)):
            owner.zero_grad()
            run(owner, x)[0].sum().backward()
        torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (model, twin)))
    assert len(set(replays)) == 2


@pytest.fixture
def trained(device, replays):
    """A model, its twin, its compiled form after that has been recorded, and an input."""
    model, x = stack(device), torch.randn(3, 8, device=device)
    twin, ours = copy.deepcopy(model), compiled(model)
    for _ in range(2):
        ours(x).sum().backward()
    model.zero_grad()
    return model, twin, ours, x


def test_a_replayed_backward_refuses_what_eagers_does(trained):
    model, _, ours, x = trained
    loss = ours(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = ours(x).sum()
    with torch.no_grad():
        model[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_replayed_backward_follows_weights_that_moved_since_forward(trained):
    model, twin, ours, x = trained
    loss, weight = ours(x).sum(), model[1].up.weight
    old, weight.data = weight.data, weight.data.clone()
    old.zero_()
    loss.backward()
    twin(x).sum().backward()
    assert_same_gradients(model, twin)


def test_hooks_run_once_and_see_what_is_saved(trained):
    model, twin, ours, x = trained
    packed, hooked = [], []
    model[0].up.weight.register_hook(hooked.append)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        offloaded = ours(x).sum()
    (offloaded + ours(x).sum() + ours(x).sum()).backward()
    (3 * twin(x).sum()).backward()
    assert_same_gradients(model, twin)
    assert len(hooked) == 1 and sum(x.shape == (3, 16) for x in packed) >= DEPTH


def test_a_pool_that_grows_at_each_size_is_given_up_and_its_graphs_captured_again(fake):
    fake.growth = 1 << 30
    ours = compiled(lambda x: x * 2, dynamic=True)
    for size in (2, 2, 3, 3, 4, 4, 5, 5):
        ours(torch.ones(size))
    assert len(fake.written) == 2
    for size in (2, 3, 4, 5) * 2:
        assert ours(torch.ones(size)).tolist() == [2] * size
    assert (len(fake.written), fake.captures) == (2, 7)


def test_a_type_that_has_no_batched_copy_is_copied(device):
    source = torch.arange(2, device=device).view(torch.uint64)
    cuda_graphs.copy_each([target := torch.empty_like(source)], [source])
    assert target.view(torch.int64).tolist() == [0, 1]


def test_layouts_and_aliases_are_eagers(device, replays):
    def views(x, y, bias):
        total = x + y + bias
        return total, total.T[1:], x[1], total.view(torch.int32), total[:0] * 2, x.shape[0]

    ours = compiled(views, dynamic=True)
    for rows in (3, 3, 3, 5, 5, 3):
        x, y = torch.randn(rows, 9, device=device)[:, 1:5], torch.randn(4, rows, device=device).T
        args = x, y, torch.randn(4, device=device).expand(rows, 4)
        assert_same([*ours(*args), x], [*views(*args), x])
    assert len(replays) == 4


def test_an_input_that_is_read_past_its_end_is_not_copied(device, replays):
    def wider(x):
        return x.as_strided((6,), (1,)) * 2

    ours, memory = compiled(wider), torch.zeros(6, device=device)
    for _ in range(3):
        torch.testing.assert_close(ours(memory.normal_()[:2]), memory * 2)
    assert replays


def test_each_replay_draws_new_random_numbers(device, replays):
    ours = compiled(lambda x: nn.functional.dropout(x, 0.5))
    results = [ours(torch.ones(256, device=device)) for _ in range(4)]
    assert len({tuple(x.tolist()) for x in results}) == 4 and len(replays) == 3


def test_a_replay_launches_nothing_from_python(fake):
    ours = compiled(lambda x: x.sin())
    for _ in range(4):
        ours(torch.ones(4))
    assert (fake.plain_launches, fake.captures, fake.replays) == (1, 1, 3)


def test_the_default_mode_captures_nothing(fake):
    ours = torch.compile(lambda x: x.sin(), backend="firesteel")
    for _ in range(3):
        ours(torch.ones(4))
    assert fake.captures == 0


@pytest.mark.parametrize(
    "function, obstacle",
    [
        (lambda x: x.new_ones(x.gt(0).sum().item()), "reads a tensor's value"),
        (lambda x: x[x > 0] + 1, "may depend on data"),
        (lambda x: torch.linalg.inv(x) + 1, "may wait for the GPU"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "decides on the CPU"),
    ],
)
def test_what_cannot_be_captured_runs_normally(fake, monkeypatch, function, obstacle):
    made, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(
        pipeline, "compile_graph", lambda *args: made.append(compile_graph(*args)) or made[-1]
    )
    ours = compiled(function, fullgraph=True)
    for x in torch.randn(3, 2, 2):
        torch.testing.assert_close(ours(x), function(x))
    assert fake.captures == 0 and obstacle in made[0].capture.obstacle


def test_explain_gives_the_reason(fake, tmp_path):
    ours = compiled(lambda x: torch.linalg.inv(x) + 1)
    report = firesteel.explain(ours, torch.eye(2))
    report.save(tmp_path / "page.html")
    for text in (str(report), (tmp_path / "page.html").read_text()):
        assert "Cannot run as a CUDA graph" in text and "may wait for the GPU" in text


def test_a_failed_capture_is_reported_once_and_changes_no_result(fake, caplog):
    fake.failure = "operation not permitted"
    ours, total = compiled(lambda x: x.add_(1) * 2), torch.zeros(3)
    with caplog.at_level(logging.WARNING, "firesteel"):
        assert [ours(total)[0].item() for _ in range(4)] == [2, 4, 6, 8]
    assert caplog.text.count("operation not permitted") == 1


def test_recordings_are_limited(fake, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 2)
    ours = compiled(lambda x: x * 2, dynamic=True)
    for size in (2, 3, 4, 5) * 3:
        assert ours(torch.ones(size)).tolist() == [2] * size
    assert fake.captures == 2


def test_a_program_from_the_cache_replays_too(fake):
    for hits in (0, 1):
        torch.compiler.reset()
        firesteel.reset()
        ours = compiled(torch.tanh)
        assert [ours(torch.zeros(2)).sum() for _ in range(2)] == [0, 0]
        assert (firesteel.stats().cache_hits, fake.replays) == (hits, hits + 1)


def test_torch_has_what_the_stand_in_has():
    begin = inspect.signature(torch.cuda.CUDAGraph.capture_begin)
    begin.bind(None, pool=None, capture_error_mode="thread_local")
    for name in ("graph_pool_handle", "is_current_stream_capturing", "stream", "mem_get_info"):
        assert callable(getattr(torch.cuda, name))
    whole = torch.arange(6.0)
    borrowed = cuda_graphs.borrowed_memory(whole[2:4])
    assert borrowed.data_ptr() == whole.data_ptr() and borrowed.equal(whole)
