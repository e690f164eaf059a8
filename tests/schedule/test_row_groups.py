"""A norm's backward reads its input and its gradient in one kernel, for all its results."""

import pytest
import torch
import torch.nn.functional as F

from firesteel import pipeline
from firesteel.ir.kernel import Kernel, is_total
from firesteel.ir.plan import reads
from firesteel.ir.text import format_plan, parse_plan
from firesteel.schedule import row_groups
from tests.support import assert_all_match_eager, recorded_results

WIDTH = 20


def layer_norm(x, weight, bias):
    return F.layer_norm(x, (WIDTH,), weight, bias)


def rms_norm_by_hand(x, weight, bias):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norm_after_a_bias(x, weight, bias):
    return F.rms_norm(x + bias, (WIDTH,), weight)


def norm_with_two_readers(x, weight, bias):
    normal, square = layer_norm(x, weight, bias), torch.eye(WIDTH)
    return normal @ square, normal @ square.flip(0), x + 1


@pytest.mark.parametrize(
    "norm, lengths, target",
    [
        (layer_norm, [16], "llvm"),
        (layer_norm, [4], "llvm"),
        (layer_norm, [13], "triton"),
        (rms_norm_by_hand, [13, 2, 16], "llvm"),
        (rms_norm_by_hand, [16], "triton"),
        (norm_after_a_bias, [13, 2, 16], "triton"),
        (norm_with_two_readers, [13], "llvm"),
        (norm_after_a_bias, [13], "interpreter"),
    ],
)
def test_one_kernel_reads_the_large_tensors(monkeypatch, norm, lengths, target):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(row_groups, "FEWEST_POINTS", 1)
    plans = recorded_results(monkeypatch, pipeline, "schedule")
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(WIDTH)) for _ in range(2)]
    calls = [(torch.randn(2, length, WIDTH, requires_grad=True), *weights) for length in lengths]
    settings = {"dynamic": len(calls) > 1, "options": {"target": target}}
    assert_all_match_eager(norm, calls, **settings, rtol=1e-4, atol=1e-4)
    backward = plans[1]
    large = {
        name
        for name, buffer in backward.buffers.items()
        if backward.hint(buffer.view().numel) == calls[0][0].numel()
    }
    assert sum(isinstance(s, Kernel) and bool(reads(s) & large) for s in backward.steps) == 1


def test_totals_are_the_interpreters(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(row_groups, "FEWEST_POINTS", 1)
    plans = recorded_results(monkeypatch, pipeline, "schedule")
    torch.manual_seed(0)
    call = [torch.randn(shape, requires_grad=True) for shape in ((11, WIDTH), WIDTH, WIDTH)]
    options = {"target": "triton", "check_kernels": True}
    assert_all_match_eager(layer_norm, [call], options=options, rtol=1e-4, atol=1e-4)
    (rows,) = [s for s in plans[1].steps if isinstance(s, Kernel) and any(map(is_total, s.body))]
    assert [loop.extent for loop in rows.outer] == [3, 4]
    assert format_plan(parse_plan(text := format_plan(plans[1]))) == text
