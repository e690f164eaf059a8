"""What ATen and AOTAutograd do only for CUDA tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.gpu.support import (
    BF16,
    F16,
    MODES,
    assert_like_eager,
    assert_near,
    assert_trains_like,
    compiled,
    randn,
    transformer,
    with_gradients,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", MODES)
def test_checkpointed_dropout_has_one_mask(gpu, mode):
    """Only on CUDA does the partitioner pass generators as inputs."""

    def dropped(x):
        for _ in range(4):
            x = checkpoint(lambda y: F.dropout(y * 1.5, 0.25), x, use_reentrant=False)
        return x

    ours, totals = compiled(dropped, mode), set()
    for _ in range(4):
        y = ours(x := torch.ones(64, 256, device=gpu, requires_grad=True))
        y.sum().backward()
        assert_near(x.grad, y.detach())
        totals.add(str(y[0].tolist()))
    assert len(totals) == 4


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_checkpointed_attention(kernel):
    """CUDA's attention counts as random even without dropout."""
    model = transformer("cuda")

    def run(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    with sdpa_kernel(kernel):
        assert_trains_like(compiled(run), model, [model] * 2, steps=2)


@pytest.mark.own_process
@pytest.mark.parametrize("passes", [1, 2])
def test_checkpointing_saves_as_much_memory_as_in_eager(passes):
    def layer():
        return nn.Sequential(
            nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)
        )

    layers, inputs = (
        nn.ModuleList(layer() for _ in range(8)).cuda(),
        randn("cuda", passes, 16384, 512),
    )

    def loss(*inputs):
        product = 1
        for x in inputs:
            for each in layers:
                x = x + checkpoint(each, x, use_reentrant=False)
            product = product * x
        return product.square().mean()

    def peak(run):
        for _ in range(2):
            layers.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            run(*inputs).backward()
        return torch.cuda.max_memory_allocated()

    assert peak(compiled(loss)) <= 1.2 * peak(loss)


IMAGE, MATRIX = (2, 8, 12, 12), (32, 64)
OTHER_SHAPES = {
    "logsigmoid": (lambda: F.logsigmoid, MATRIX),
    "logsigmoid of a row": (lambda: F.logsigmoid, (100,)),
    "multilabel": (lambda: lambda x: F.multilabel_soft_margin_loss(x, x.gt(0).float()), MATRIX),
    "half to float": (lambda: lambda x: x.half().softmax(-1, dtype=torch.float32), MATRIX),
    "rms norm": (lambda: nn.RMSNorm(64), MATRIX),
    "batch norm": (lambda: nn.BatchNorm2d(8).eval(), IMAGE),
    "instance norm": (lambda: nn.InstanceNorm2d(8, affine=True), IMAGE),
    "lstm cell": (lambda: nn.LSTMCell(64, 16), MATRIX),
    "bag": (lambda: lambda x: F.embedding_bag(x[:6].argmax(1).view(2, 3) % 32, x), MATRIX),
    "grid": (lambda: lambda x: F.grid_sample(x, x[:, :5, :5, :2], align_corners=True), IMAGE),
}


@pytest.mark.parametrize("name", OTHER_SHAPES)
def test_ops_whose_hidden_results_differ(gpu, name):
    make, shape = OTHER_SHAPES[name]
    function = make()
    function = function.to(gpu) if isinstance(function, nn.Module) else function
    assert_like_eager(function, randn(gpu, *shape, grad=True), share=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", MODES)
def test_convolutions_under_autocast(gpu, layout, mode):
    def block():
        return nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32), nn.SiLU())

    model = nn.Sequential(block(), block(), block(), nn.AvgPool2d(2)).to(gpu, memory_format=layout)
    twin, ours = copy.deepcopy(model), compiled(model, mode)
    x = randn(gpu, 8, 32, 32, 32).contiguous(memory_format=layout).requires_grad_()
    for _ in range(3):
        with torch.autocast(gpu, F16 if gpu == "cuda" else BF16):
            got, want = with_gradients(ours, [x], model), with_gradients(twin, [x], twin)
        assert_near(got, want, 5e-2)
        assert got[0].stride() == want[0].stride()
    for training in (True, False):
        model.train(training), twin.train(training)
        with torch.autocast(gpu, F16 if gpu == "cuda" else BF16), torch.inference_mode():
            assert_near(ours(x), twin(x), 3e-2)
        assert_near([*model.buffers()], [*twin.buffers()], 1e-2)


def test_a_learned_bias_for_attention_at_odd_lengths(gpu):
    def attend(qkv, slopes):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        at = torch.arange(q.shape[2], device=q.device)
        bias = (at[:, None] - at).abs() * -slopes[:, None, None]
        bias = bias.masked_fill(at >= len(at) - 9, -torch.inf).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias[None]).transpose(1, 2).flatten(2)

    slopes, ours = torch.linspace(0.03, 0.25, 4, device=gpu, requires_grad=True), compiled(attend)
    for length in (64, 72, 61, 35):
        args = randn(gpu, 2, length, 3, 4, 32, dtype=BF16, grad=True), slopes
        assert_near(with_gradients(ours, args), with_gradients(attend, args), 5e-2)


WITH_THE_CPU = {
    "number with a gradient": (lambda x, s: x * s, torch.tensor(0.5, requires_grad=True)),
    "computed number": (lambda x, s: x * s + s.exp(), torch.tensor(0.5)),
    "large integer": (lambda x, s: x.long() + s, torch.tensor(2**40)),
    "negative integer": (lambda x, s: (x * 9).long() // s, torch.tensor(-3)),
    "flag": (lambda x, s: torch.where(s, x, -x), torch.tensor(False)),
    "indices": (lambda x, at: x[at][:, [1, 5]] + 1, torch.tensor([3, -1])),
    "round trip": (lambda x, y: ((x + 1).cpu() * y).to(x.device) * 2, torch.ones(64)),
}


@pytest.mark.parametrize("name", WITH_THE_CPU)
def test_cpu_tensors_beside_cuda_ones(gpu, name):
    function, on_the_cpu = WITH_THE_CPU[name]
    assert_like_eager(function, randn(gpu, 64, 64), on_the_cpu)


def test_pinned_results_are_told_from_plain_ones():
    for pin in (False, True, False):

        def staged(x, pin=pin):
            return torch.empty(3, pin_memory=pin).copy_(x * 2), torch.zeros(3, pin_memory=pin)

        torch.compiler.reset()
        got, want = compiled(staged)(torch.ones(3)), staged(torch.ones(3))
        assert_near(got, want)
        assert [x.is_pinned() for x in got] == [pin, pin]
