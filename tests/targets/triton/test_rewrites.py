"""What is done only for a GPU: values in Triton's interpreter, and plans for a fake GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from firesteel import pipeline
from firesteel.graph import gpu_matmuls
from firesteel.graph.losses import chunks, log_probabilities
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Allocate, Call, View, leaves
from firesteel.lowering import channels_last
from firesteel.lowering.ops import convolution
from firesteel.targets.choice import Llvm, Triton
from firesteel.targets.triton import peeling
from firesteel.targets.triton.device import H100
from tests.ir.kernels import SOFTMAX, assert_matches_interpreter, case
from tests.support import assert_matches_eager, compiled, recorded_results
from tests.targets.triton.fake_models import programs_for
from tests.targets.triton.support import access_bits, compile_kernels
from tests.targets.triton.support import compiled as binary_of

TRITON = {"target": "triton"}
BF16 = torch.bfloat16


@pytest.fixture
def plans(monkeypatch):
    return recorded_results(monkeypatch, pipeline, "schedule")


def calls(plans, name):
    return [s for plan in plans for s in plan.steps if isinstance(s, Call) and name in s.op]


def kernels(plan):
    return [step for step in plan.steps if isinstance(step, Kernel)]


def head_and_loss(hidden, weight, bias, labels):
    logits = F.linear(hidden, weight, bias)
    return logits, F.cross_entropy(logits.float(), labels)


@pytest.mark.parametrize("grad, dynamic", [(False, False), (True, False), (True, True)])
def test_a_padded_head_and_its_recomputed_loss(monkeypatch, plans, grad, dynamic):
    monkeypatch.setattr(gpu_matmuls, "SHORTEST_SIDE", 2)
    monkeypatch.setattr(log_probabilities, "FEWEST_LOGITS", 1)
    torch.manual_seed(0)
    args = [torch.randn(s, dtype=BF16, requires_grad=grad) for s in ((6, 11), (13, 11), (13,))]
    args[1:] = [nn.Parameter(x.detach(), grad) for x in args[1:]]
    labels = torch.tensor([0, 12, -100, 3, 3, 7])
    settings = {"options": TRITON, "dynamic": dynamic, "rtol": 0.03, "atol": 0.03}
    assert_matches_eager(head_and_loss, *args, labels, **settings)
    operands = [x for call in calls(plans, "mm") for x in leaves(call.args) if isinstance(x, View)]
    assert operands and not {11, 13} & {size for x in operands for size in x.sizes}
    wide = [b for plan in plans for b in plan.buffers.values() if b.dtype is torch.float32]
    touched = {i.attr.buffer for plan in plans for k in kernels(plan) for i in k.accesses()}
    assert not [b for b in wide if b.sizes[1:] == (13,) and b.name in touched and len(plans) == 1]


def test_logits_may_change_before_backward(monkeypatch):
    monkeypatch.setattr(log_probabilities, "FEWEST_LOGITS", 1)
    gradients, labels = [], torch.tensor([1, 0, 4])
    for loss in (compiled(F.cross_entropy, **TRITON), F.cross_entropy):
        leaf = torch.arange(15.0).view(3, 5).sin().requires_grad_()
        result = loss(logits := leaf * 1, labels)
        logits.zero_()
        gradients.append(torch.autograd.grad(result, leaf))
    torch.testing.assert_close(*gradients)


def plan_a_large_loss():
    with torch.device("meta"):
        shapes = (4096, 768), (50257, 768), (50257,)
        args = [torch.empty(shape, dtype=BF16, requires_grad=True) for shape in shapes]
        labels = torch.zeros(4096, dtype=torch.int64)
    programs_for(H100, lambda *args: head_and_loss(*args)[1], *args, labels)


def test_a_large_loss_runs_in_chunks_of_padded_rows(plans):
    plan_a_large_loss()
    body, *others = (
        [plan.buffers[s.buffer] for s in plan.steps if type(s) is Allocate and not s.reuses]
        for plan in plans
    )
    large = [(b.dtype, b.sizes) for b in body if b.view().numel > 512 * 50000]
    assert large == [(BF16, (512, 50264))] * 2
    assert max(b.view().numel for buffers in others for b in buffers) == 50264 * 768


def test_whole_logits_are_saved_once_and_narrow(monkeypatch, plans):
    monkeypatch.setattr(chunks, "FEWEST_CLASSES", 1 << 20)
    plan_a_large_loss()
    for plan in plans:
        touched = {i.attr.buffer for kernel in kernels(plan) for i in kernel.accesses()}
        large = [b for b in map(plan.buffers.get, touched) if b.view().numel > 4096 * 50000]
        assert {(b.dtype, b.strides) for b in large} == {(BF16, (50264, 1))} and len(large) <= 2


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
            *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8)),
        )

    def forward(self, x):
        return (x + self.body(x)).relu()


def test_images_stay_channels_last_from_forward_to_backward(monkeypatch, plans):
    for module in (channels_last, convolution):
        monkeypatch.setattr(module, "is_for_cudnn", lambda example: True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), Residual(), Residual())
    x = torch.randn(2, 3, 10, 10, requires_grad=True)
    settings = {"options": {"reuse_blocks": False}, "rtol": 1e-3, "atol": 1e-3}
    assert_matches_eager(lambda model, x: model(x), model, x, **settings)
    images = [x for call in calls(plans, "convolution") for x in call.args[:2]]
    assert len(images) == 20 and all(x.strides[1] == 1 for x in images)
    backward = plans[1]
    saved = [backward.buffers[name] for name in backward.inputs]
    assert sum(b.sizes[:1] == (2,) and b.strides[1] != 1 for b in saved) <= 3


@pytest.mark.parametrize("shape, dim, dynamic", [((3, 1031), 1, False), ((999, 5), 0, True)])
def test_long_scans_are_cut_into_chunks(monkeypatch, plans, shape, dim, dynamic):
    eager = Triton.appetite._replace(tasks=32, smallest_task=64, launch=0)
    monkeypatch.setattr(Llvm, "appetite", eager)

    def scans(x):
        return x.cumsum(dim), (x * 3).round().cummax(dim), x.logcumsumexp(dim)

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert_matches_eager(scans, x, dynamic=dynamic, rtol=1e-4, atol=1e-4)
    assert all(plans[0].hint(kernel.inner[0].extent) < 200 for kernel in kernels(plans[0]))


@pytest.mark.parametrize("length, dynamic", [(1024, False), (1031, False), (999, True)])
def test_a_long_softmax_is_two_kernels(monkeypatch, plans, length, dynamic):
    eager = Triton.appetite._replace(tasks=64, smallest_task=64, launch=0)
    monkeypatch.setattr(Llvm, "appetite", eager)
    x = torch.randn(5, length, generator=torch.Generator().manual_seed(0)) * 20
    x[1, :700], x[2], x[3, 500], x[4, -1] = -torch.inf, -torch.inf, torch.inf, torch.nan
    for softmax in (torch.softmax, torch.log_softmax):
        assert_matches_eager(lambda x: softmax(x, 1), x, dynamic=dynamic)  # noqa: B023
        assert len(kernels(plans[-1])) == 2


def unpacked(x, packed, scales):
    levels = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 32)
    return F.linear(x, ((levels.to(x.dtype) - 8) * scales).flatten(1))


@pytest.mark.parametrize("rows, depth", [(5, 64), (3, 4192)])
def test_one_row_by_quantised_weights(rows, depth):
    torch.manual_seed(0)
    x, scales = torch.randn(1, depth, dtype=BF16), torch.rand(rows, depth // 32, 1, dtype=BF16)
    packed = torch.randint(256, (rows, depth // 2), dtype=torch.uint8)
    assert_matches_eager(unpacked, x, packed, scales, options=TRITON)
    levels = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
    assert_matches_eager(lambda x, w: F.linear(x, w.to(x.dtype)), x, levels, options=TRITON)


def test_a_pool_shares_the_scale_of_what_it_pads():
    def pooled(x, scale):
        scaled = (x * scale[:, None, None]).relu()
        return F.max_pool2d(scaled, 3, 2, 1), F.avg_pool2d(x + scale[:, None, None], 3, 1, 1)

    torch.manual_seed(0)
    x = torch.randn(1, 8, 6, 6, dtype=BF16).to(memory_format=torch.channels_last)
    assert_matches_eager(pooled, x, torch.randn(8, dtype=BF16), options=TRITON)


def test_dropout_is_part_of_the_kernel_around_it(plans):
    x = torch.ones(64, 256, requires_grad=True)
    y = compiled(lambda x: F.dropout(x * 3, 0.25) + 1, **TRITON)(x)
    y.sum().backward()
    assert len(kernels(plans[0])) == 1 and x.grad.equal(y - 1)
    kept = y.detach().eq(5).view(-1, 4).float()
    assert y.unique().tolist() == [1, 5] and kept.mean(0).sub(0.75).abs().max() < 0.03
    assert (kept.T.corrcoef() - torch.eye(4)).abs().max() < 0.06


def test_autocast_converts_all_weights_in_one_launch(plans):
    def layers(model, x):
        with torch.autocast("cpu"):
            return model(x)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    x = torch.randn(4, 16)
    assert_matches_eager(layers, model, x, options=TRITON, rtol=0.02, atol=0.02)
    forward, backward = plans
    assert len(calls([forward], "foreach")) == len(calls([backward], "foreach")) == 1
    assert len(kernels(forward)) == 1


def odd_rows(rows, length, step):
    return case("odd", f"outer(i0={rows}), inner(j0={length})", SOFTMAX.format(f"{step}*i0 + j0"))


@pytest.mark.parametrize("step", [20483, 20484])
def test_rows_with_odd_ends(step):
    assert_matches_interpreter(compile_kernels, odd_rows(3, 20483, step))
    _, ptx = binary_of(odd_rows(4096, 20483, step))
    assert 128 in access_bits(ptx, "ld") & access_bits(ptx, "st")


def test_a_long_strip_with_an_odd_end(monkeypatch):
    monkeypatch.setattr(peeling, "_SHORTEST_STRIP", 1)
    strip = case("strip", "outer(i0=1001)", "store(p1[i0], neg(load(f32, p0[i0])))")
    assert_matches_interpreter(compile_kernels, strip)
    assert 128 in access_bits(binary_of(strip)[1], "ld")


def test_a_sigmoid_is_approximate_only_where_16_bits_hide_that():
    def gate(result):
        lines = f"y = div(1.0, add(exp(neg(load(f32, p0[i0]))), 1))\nstore(p1[i0], {result})"
        return (
            "rcp.approx"
            in binary_of(case("gate", "outer(i0=64)", lines.replace("1.0", "const(f32, 1.0)")))[1]
        )

    assert gate("cast(bf16, y)") and not gate("y") and not gate("cast(bf16, floor(y))")
    x = torch.tensor([-torch.inf, -100, -88, -1, -0.0, 0, 1, 100, torch.inf, torch.nan], dtype=BF16)
    got = compiled(F.silu, **TRITON)(x)
    torch.testing.assert_close(got, F.silu(x), rtol=0, atol=0, equal_nan=True)
    assert got.signbit()[1:-1].equal(F.silu(x).signbit()[1:-1])
