"""Budgets of launches, bytes and instructions, counted for an H100 as `make gpu-estimate` does."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("triton")

from benches.gpu.estimate import ours
from benches.gpu.estimate.__main__ import estimates
from benches.gpu.estimate.absent import absent_gpu, fake_cuda_tensors
from benches.gpu.estimate.counts import Estimate, Launch, least_bytes, shortfalls
from benches.gpu.estimate.machine_code import Code
from firesteel.runtime import chunks

MIB = 1 << 20


def empty(*sizes, dtype=torch.bfloat16, grad=False):
    return torch.empty(sizes, dtype=dtype, requires_grad=grad)


def estimate(function, arguments):
    with absent_gpu():
        with fake_cuda_tensors():
            given = arguments()
        return ours.estimate(function, lambda call: call(*given))


def kernels(function, arguments):
    """The launches, which must all be kernels that meet the conditions and spill nothing."""
    found = estimate(function, arguments)
    assert not [*shortfalls(found, None)]
    assert all(x.kind == "kernel" and not x.code.spilled_bytes for x in found.launches)
    return found.launches


def instructions(launch):
    return launch.instructions / launch.elements


def test_each_condition_can_fail():
    def launch(programs=132, size=4 * MIB, each=1):
        return Launch("k", "kernel", {"x": size}, {}, 2 * MIB, programs, 128, Code(each, 128, 0))

    def failed(*launches):
        return [*shortfalls(Estimate([*launches], 4 * MIB), Estimate([launch()], 4 * MIB))]

    assert failed(launch()) == failed(launch(size=4.3 * MIB)) == []
    assert failed(launch(size=MIB), launch(size=MIB)) == ["more launches"]
    assert failed(launch(size=5 * MIB)) == ["more bytes"]
    assert failed(launch(each=2600)) == ["too many instructions"]
    assert failed(launch(programs=65)) == ["too few programs"]


def test_what_only_kernels_pass_on_is_not_needed():
    launches = [
        Launch("a", "kernel", {"x": 1}, {"t": 10}),
        Launch("b", "kernel", {"x": 1, "t": 10}, {"u": 100}),
        Launch("mm", "library", {"u": 100}, {"v": 1000}),
        Launch("c", "kernel", {"v": 1000}, {"y": 10000}),
    ]
    assert least_bytes(launches, {"y"}) == 11101


def test_a_loop_counts_at_every_step():
    short, long = (
        kernels(lambda x: x.exp().sum(1), lambda n=n: [empty(1024, n)])[0]
        for n in (1 << 15, 1 << 19)
    )
    assert 8 < instructions(long) < instructions(short) < 1.5 * instructions(long)


def test_swiglu_and_division_in_16_bits():
    forward, backward = kernels(
        lambda a, b: F.silu(a) * b, lambda: [empty(2048, 4096, grad=True) for _ in range(2)]
    )
    (ratio,) = kernels(torch.div, lambda: [empty(2048, 4096) for _ in range(2)])
    assert instructions(forward) < 14 and instructions(backward) < 28 and instructions(ratio) < 15


def test_dropout_uses_every_word_of_a_draw():
    found = estimate(lambda x: F.dropout(x * 3, 0.1) + 1, lambda: [empty(2048, 4096)])
    (launch,) = [x for x in found.launches if x.bytes > MIB]
    assert instructions(launch) < 40 and launch.code.load_bits == 128


def test_rows_of_an_odd_length_load_vectors():
    (launch,) = kernels(
        lambda x: x.float().logsumexp(1).exp(), lambda: [empty(4096, 50257, dtype=torch.float32)]
    )
    assert launch.code.load_bits == 128


def test_a_scan_and_a_softmax_of_one_row_use_the_whole_gpu():
    for function, most in ((lambda x: x.cumsum(0), 3), (lambda x: x.softmax(0), 2)):
        launches = kernels(function, lambda: [empty(1 << 24, dtype=torch.float32)])
        assert len(launches) <= most and sum(x.bytes for x in launches) < 193 * MIB


def test_a_norms_backward_sums_its_columns_on_the_way():
    def arguments():
        return [empty(*sizes, grad=True) for sizes in ((8192, 768), (768,), (768,))]

    _, *backward = kernels(lambda x, *both: F.layer_norm(x, [768], *both), arguments)
    assert len(backward) == 2 and sum(x.bytes for x in backward) < 43 * MIB


def test_one_row_reads_quantised_weights_once():
    def unpacked(x, packed, scales):
        levels = torch.stack([packed & 15, packed >> 4], -1).view(4096, 32, 128)
        return F.linear(x, ((levels.to(x.dtype) - 8) * scales).flatten(1))

    def with_weight(*others):
        return lambda: [empty(1, 4096), *[empty(*sizes, dtype=dtype) for sizes, dtype in others]]

    bytes_and_scales = with_weight(((4096, 4096), torch.int8), ((4096,), torch.bfloat16))
    for function in (lambda x, w, s: F.linear(x, w.to(x.dtype)) * s, torch._weight_int8pack_mm):
        (launch,) = kernels(function, bytes_and_scales)
        assert launch.bytes < 16.1 * MIB and launch.code.load_bits == 128
    nibbles = with_weight(((4096, 2048), torch.uint8), ((4096, 32, 1), torch.bfloat16))
    (launch,) = estimate(unpacked, nibbles).launches
    assert launch.bytes < 8.3 * MIB and instructions(launch) < 17


def test_images_are_turned_once_and_pooled_within_the_issue_rate():
    def arguments():
        stem = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
        rest = [nn.MaxPool2d(3, 2, 1), nn.Conv2d(64, 64, 1, bias=False), nn.AdaptiveAvgPool2d(1)]
        return nn.Sequential(*stem, *rest).eval(), empty(32, 3, 224, 224, dtype=torch.float32)

    def run(model, x):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            return model(x)

    found = estimate(run, arguments)
    assert not [*shortfalls(found, None)] and found.bytes < 1.01 * found.least_bytes < 103 * MIB


@pytest.mark.slow
def test_attention_written_by_hand_stores_no_scores():
    def attend(x, weights, hidden):
        with torch.autocast("cuda", torch.bfloat16):
            q, k, v = ((x @ w).unflatten(-1, (12, 64)).transpose(1, 2) for w in weights[:3])
            mixed = (q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ v
            return mixed.transpose(1, 2).flatten(2) @ weights[3]

    def arguments():
        weights = [empty(768, 768, grad=True) for _ in range(4)]
        return empty(8, 1024, 768), weights, empty(1024, 1024, dtype=torch.bool)

    own = [x for x in estimate(attend, arguments).launches if x.code]
    assert len(own) == 4 and sum("firesteel.attention" in x.name for x in own) == 3
    assert all(x.bytes < 80 * MIB and not x.code.spilled_bytes for x in own)


@pytest.mark.slow
def test_a_loss_in_chunks_calls_only_aligned_matmuls():
    def arguments():
        head = nn.Linear(768, 50257, bias=False, dtype=torch.bfloat16)
        return head, empty(4096, 768, grad=True), empty(4096, dtype=torch.int64)

    with patch.object(chunks, "add_product", None):  # That is many calls, and stops a CUDA graph.
        found = estimate(
            lambda head, x, labels: F.cross_entropy(head(x).float(), labels), arguments
        )
    products = [x for x in found.launches if x.kind == "library"]
    assert len(products) == 3 * 8
    assert not any(
        size % 50257 == 0 for x in products for size in (*x.reads.values(), *x.writes.values())
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "case, layers, launches, megabytes",
    [("vit/training", 2, 87, 2870), ("decoding/inference", 2, 38, 296)],
)
def test_a_model_keeps_to_its_budget(case, layers, launches, megabytes):
    found, _ = estimates(case, layers, peer=False, peers_code=False)
    assert not [*shortfalls(found, None)]
    assert len(found.launches) <= launches and found.bytes <= megabytes * MIB
