"""`reduce-overhead` among what only real CUDA graphs have: generators, pools, threads."""

import copy
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

import firesteel
from firesteel import driver
from firesteel.runtime import recording
from tests.gpu.support import (
    BF16,
    GRAPHS,
    assert_near,
    assert_trains_like,
    compiled,
    randn,
    transformer,
    with_gradients,
)

pytestmark = pytest.mark.gpu

KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


@pytest.fixture(autouse=True)
def no_capture_fails(caplog, request):
    yield
    if "spoilt" not in request.node.name:
        assert not [r.message for r in caplog.get_records("call") if "capturing it" in r.message]


@pytest.fixture
def replays(monkeypatch):
    seen, run = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda r, a: seen.append(r) or run(r, a))
    return seen


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by_block"])
def test_training_with_each_attention_kernel(kernel, whole, replays, monkeypatch):
    """Block by block, what attention saves is copied, and its seed is a uint64."""
    if not whole:
        monkeypatch.setattr(driver, "joint_capture", lambda *_: None)
    model = transformer("cuda")
    with sdpa_kernel(kernel):
        assert_trains_like(compiled(model, GRAPHS), model, [model] * 2)
    assert len(replays) == 6 if whole else len(replays) >= 24


@pytest.mark.own_process
def test_a_spoilt_capture_is_only_a_warning(caplog, monkeypatch, replays):
    def waiting(*args, mm=torch.mm, **kwargs):
        args[0].sum().item()
        return mm(*args, **kwargs)

    x = randn("cuda", 8, 8)
    with monkeypatch.context() as patches, caplog.at_level(logging.WARNING, "firesteel"):
        patches.setattr(torch, "mm", waiting)
        ours = compiled(lambda x: x @ x + 1, GRAPHS)
        for _ in range(4):
            assert_near(ours(x), x @ x + 1)
    assert caplog.text.count("capturing it failed") == 1 and not replays
    assert torch.rand(4, device="cuda").lt(1).all()
    torch.ones(4).pin_memory()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before
    dropping = compiled(lambda x: F.dropout(x), GRAPHS)
    assert len({dropping(x).sum().item() for _ in range(4)}) == 4 and len(replays) == 3


@pytest.mark.own_process
def test_cudnn_does_not_benchmark_inside_a_capture(caplog, replays):
    """It would, if the copy of an input were better aligned than the input."""
    torch.backends.cudnn.benchmark = True
    convolution = nn.Conv2d(8, 16, 3).cuda()
    x, ours = randn("cuda", 4 + 16384)[4:].view(2, 8, 32, 32), compiled(convolution, GRAPHS)
    with torch.no_grad():
        for _ in range(4):
            assert_near(ours(x), convolution(x), 2e-3)
    assert len(replays) == 3


@pytest.mark.own_process
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_serve_at_once(own_streams, replays):
    model, gate = transformer("cuda").requires_grad_(False), threading.Barrier(3)
    ours, requests = compiled(model, GRAPHS), randn("cuda", 3, 12, 2, 128, 128, dtype=BF16)
    wanted = [[model(x) for x in batch] for batch in requests]
    ours(requests[0, 0].clone())
    torch.cuda.synchronize()

    def serve(number):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            gate.wait(30)
            assert_near([ours(x.clone()) for x in requests[number]], wanted[number])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))
    assert len(replays) >= 30 and torch.rand(4, device="cuda").lt(1).all()


@pytest.mark.own_process
def test_dropout_follows_the_seed_after_a_capture_in_inference_mode(gpu):
    layers = nn.Sequential(nn.Linear(256, 256), nn.Dropout()).to(gpu)
    ours, x, seen = compiled(layers, GRAPHS), randn(gpu, 64, 256), []
    with torch.inference_mode():
        for _ in range(3):
            ours(x)
    for seed in (1, 1, 1, 2):  # A normal call, a capture, and two replays.
        torch.manual_seed(seed)
        layers.zero_grad()
        seen.append(ours(x))
        seen[-1].sum().backward()
        assert_near(layers[0].bias.grad, 2.0 * seen[-1].ne(0).sum(0))
    assert seen[0].equal(seen[1]) and seen[0].equal(seen[2]) and not seen[0].equal(seen[3])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.cache = nn.Linear(128, 128), nn.Buffer(torch.zeros(1, 2, 64, 64))

    def forward(self, x, at):
        query = self.project(x).view(1, 2, 1, 64)
        self.cache.index_copy_(2, at, query)
        seen = torch.arange(64, device=x.device).le(at).view(1, 1, 1, 64)
        return x + F.scaled_dot_product_attention(query, self.cache, self.cache, seen).flatten(1)


class Decoders(nn.ModuleList):
    def forward(self, x, at):
        for layer in self:
            x = layer(x, at)
        return x


@pytest.mark.parametrize("way_in", [compiled, firesteel.compile], ids=["backend", "compile"])
def test_decoding_while_weights_are_replaced(gpu, way_in):
    model = Decoders(Decoder() for _ in range(6)).to(gpu, torch.float16)
    twin, ours, retired = copy.deepcopy(model), way_in(model, mode=GRAPHS), []
    for step in range(12):
        for layer in (model[2].project, twin[2].project):
            retired.append(layer.weight.data)  # Stale values stay where a graph last read them.
            if step == 4:
                layer.weight.data = layer.weight.data / 2
            elif step == 8:
                layer.weight = nn.Parameter(-layer.weight.data)
        x, at = randn(gpu, 1, 128, dtype=torch.float16), torch.tensor([step], device=gpu)
        with torch.no_grad():
            assert_near(ours(x, at), twin(x, at), 2e-2)
    assert_near([*model.buffers()], [*twin.buffers()], 2e-2)


def test_a_compiled_optimizer(gpu):
    shapes = [(257, 33), (4096,), (7,), (512, 512), ()] * 2
    ours = [nn.Parameter(randn(gpu, *shape)) for shape in shapes]
    theirs = copy.deepcopy(ours)
    fast = torch.optim.AdamW(ours, torch.tensor(1e-2, device=gpu), capturable=gpu == "cuda")
    slow, step = torch.optim.AdamW(theirs, 1e-2), compiled(lambda: fast.step(), GRAPHS)
    for _ in range(5):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        slow.step()
    assert_near(ours, theirs, 1e-3)


@pytest.mark.own_process
def test_inside_the_users_own_graphs():
    model = transformer("cuda", 3)
    twin, sample = copy.deepcopy(model), randn("cuda", 2, 128, 128, dtype=BF16, grad=True)
    graphed = torch.cuda.make_graphed_callables(compiled(model), (sample,))
    assert_trains_like(graphed, twin, [model, twin], steps=2)


@pytest.mark.own_process
@pytest.mark.parametrize("training", [False, True])
def test_many_lengths_keep_the_memory_of_a_few(training):
    layers = nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 32768), nn.LogSoftmax(-1)
    model = nn.Sequential(*layers).cuda().requires_grad_(training)
    ours, lengths = compiled(model, GRAPHS, dynamic=True), range(200, 520, 8)
    for length in lengths:
        x = randn("cuda", length, 64)
        for _ in range(3):
            got = with_gradients(ours, [x], model)
        assert_near(got, with_gradients(model, [x], model), 1e-3)
        del got
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < (20 if training else 10) * max(lengths) * 32768 * 4


def test_a_recording_keeps_no_weight_alive():
    ours = compiled(lambda x, weight: (x @ weight).sin(), GRAPHS)
    weight = nn.Parameter(torch.randn(8, 8, device="cuda"))
    for _ in range(3):
        ours(torch.randn(3, 8, device="cuda", requires_grad=True), weight).sum().backward()
    memory = StorageWeakRef(weight.untyped_storage())
    del weight
    gc.collect()
    assert memory.expired()
