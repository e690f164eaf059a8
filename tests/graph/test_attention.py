import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.graph import attention
from firesteel.runtime.attention import hides_later_keys
from firesteel.runtime.attention_ops import ATTENTION, ATTENTION_BACKWARD
from tests.support import assert_all_match_eager, compiled

FORWARD, BACKWARD = "firesteel.attention.default", "firesteel.attention_backward.default"
LOWEST = torch.finfo(torch.float32).min
LENGTH = 6


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    torch.manual_seed(0)
    for name in ("SHORTEST", "SHORTEST_IN_TILES"):
        monkeypatch.setattr(attention, name, LENGTH)
    for name in ("FEWEST_SCORES", "FEWEST_ROWS_IN_TILES"):
        monkeypatch.setattr(attention, name, 0)


@pytest.fixture(params=["llvm", "triton"])
def target(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(attention, "matmul_may_use_tf32", lambda: True)
    return {"options": {"target": request.param}}


def heads(length=LENGTH, width=4):
    return torch.randn(2, length, 3, width).transpose(1, 2)


def is_recognised(fn, *calls, **settings):
    ops = assert_all_match_eager(fn, calls, **settings).library_ops
    assert (BACKWARD in ops) == (FORWARD in ops and any(x.requires_grad for x in calls[0]))
    return FORWARD in ops


def trained(call, count=3):
    return tuple(x.detach().requires_grad_(at < count) for at, x in enumerate(call))


def spoiled(x, value):
    x = x.clone()
    x[0, 1, -1, 2] = value
    return x


MASKS = {
    "none": lambda scores, keep: scores,
    "added": lambda scores, keep: scores + keep.float().log(),
    "added first": lambda scores, keep: (~keep * LOWEST) + scores,
    "filled": lambda scores, keep: scores.masked_fill(~keep, -math.inf),
    "filled with a finite number": lambda scores, keep: scores.masked_fill(~keep, -1e4),
    "where": lambda scores, keep: torch.where(keep, scores, LOWEST),
    "where not": lambda scores, keep: torch.where(~keep, -math.inf, scores),
}


@pytest.mark.parametrize("name", MASKS)
def test_results_and_gradients_are_eagers_for_masked_rows_and_odd_values(name):
    assert_odd_values_are_eagers(name, {})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["added first", "filled", "where"])
@pytest.mark.parametrize("target", ["triton"], indirect=True)
def test_so_they_are_in_tritons_kernels(name, target):
    assert_odd_values_are_eagers(name, target)


def assert_odd_values_are_eagers(name, target):
    def attend(q, k, v, keep):
        return MASKS[name](q @ k.mT / 2, keep).softmax(-1) @ v

    q, k, v = heads(), heads(9), heads(9)
    keep = torch.ones(LENGTH, 9, dtype=torch.bool).tril()
    dead_row = keep.clone().index_fill(0, torch.tensor(2), False)
    calls = [(q, k, v, keep), (q, k, v, dead_row), (q * 0, k, v, keep)]
    calls.append((torch.full_like(q, -80.0), torch.full_like(k, 80.0), v, keep))
    for value in (math.nan, math.inf, -math.inf):
        calls += [(spoiled(q, value), k, v, keep), (q, spoiled(k, value), v, keep)]
        calls.append((q, k, spoiled(v, value), keep))
    assert is_recognised(attend, *map(trained, calls), **target, rtol=1e-4, atol=2e-3)


def test_an_infinite_gradient_spreads_as_in_eager(target):
    def attend(q, k, v, weights):
        return ((q @ k.mT).softmax(-1) @ v) * weights

    calls = [(heads(), heads(), heads(), spoiled(heads(), x)) for x in (1, math.inf, math.nan)]
    assert is_recognised(attend, *map(trained, calls), **target)


def test_only_some_operands_are_trained_under_a_checkpoint(target):
    def attend(q, k, v):
        return checkpoint(lambda q: (q @ k.mT * 0.3).softmax(-1) @ v, q, use_reentrant=False)

    assert is_recognised(attend, trained((heads(), heads(), heads()), count=1), **target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_are_rounded_as_in_eager_over_several_tiles(monkeypatch, dtype):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def attend(q, k, v, bias):
        return (q @ k.mT * 0.3 + bias).softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    q, k, v = (torch.randn(1, 2, n, width) for n, width in ((70, 8), (150, 8), (150, 24)))
    bias = torch.randn(70, 150)
    bias[3], bias[:, :64] = torch.finfo(dtype).min / 2, -math.inf
    # Scores this large lose a tenth to rounding, which only the same rounding repeats.
    call = trained([x.to(dtype) for x in (q * 4, k * 4, v / 4, bias)])
    assert is_recognised(attend, call, options={"target": "triton"}, rtol=0.03, atol=0.03)


def test_the_operators_mean_what_was_written():
    q, k, v, keep = *trained((heads(), heads(), heads())), torch.rand(LENGTH, LENGTH) > 0.5
    want = (q @ k.mT * 0.3).masked_fill(~keep, -1e4).softmax(-1) @ v
    operands = q, k, v, keep[None, None], 0.3, -1e4, False, q.dtype, q.dtype
    with torch.no_grad():
        saved = ATTENTION(*operands)
        gradients = ATTENTION_BACKWARD(grad := heads(), *saved, *operands)
    torch.testing.assert_close(saved[0], want)
    torch.testing.assert_close(gradients, torch.autograd.grad(want, (q, k, v), grad))


def test_only_keys_that_are_hidden_are_skipped():
    def attend(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    causal = torch.full((LENGTH, LENGTH), LOWEST).triu(1)
    leaky = causal.clone().index_fill(0, torch.tensor(2), 0)
    q, k, v = heads(), heads(), heads()
    calls = [(q, k, v, causal), (q, k, v, leaky), (q, k, spoiled(v, math.nan), causal)]
    assert is_recognised(attend, *calls) and is_recognised(attend, *map(trained, calls))
    answers = [hides_later_keys(bias[None, None], *rest, 1.0) for *rest, bias in calls]
    assert answers == [True, False, False]


@pytest.mark.parametrize("count", [0, 3], ids=["inference", "training"])
def test_three_dims_shared_keys_and_any_length(count):
    def attend(q, k, v, bias):
        scores = torch.bmm(q[0], k[0]) * 0.3 + bias
        shared = torch.nn.functional.dropout((q @ k[:, :1]).softmax(3), 0.5, training=False)
        return scores.softmax(-1).bmm(v[0]), (shared @ v[:, :1]).transpose(1, 2).flatten(2)

    calls = [(heads(n), heads(n).mT.contiguous(), heads(n), torch.randn(n, 1)) for n in (7, 9, 2)]
    stats = assert_all_match_eager(attend, [trained(x, count) for x in calls], dynamic=True)
    assert stats.library_ops[FORWARD] == 2


def also_returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


OTHERS = {
    "weights used elsewhere": also_returns_weights,
    "softmax over queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "transposed weights": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "narrower values": lambda q, k, v: (q @ k.mT).softmax(-1) @ v[..., :2],
    "a mild fill": lambda q, k, v: (q @ k.mT).masked_fill(q[..., :1] > 0, -2).softmax(-1) @ v,
    "dropout": lambda q, k, v: torch.dropout((q @ k.mT).softmax(-1), 1.0, True) @ v,
    "short": lambda q, k, v: (q[:, :, 1:] @ k.mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_the_kernel_cannot_do_is_left(name):
    assert not is_recognised(OTHERS[name], (heads(), heads(), heads()))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5


IN_TRAINING = {
    "a trained bias": lambda q, k, v, b: (q @ k.mT + b).softmax(-1) @ v,
    "another backward": lambda q, k, v, b: Halved.apply(q @ k.mT).softmax(-1) @ v,
    "only values trained": lambda q, k, v, b: (q @ k.mT).detach().softmax(-1) @ v,
}


@pytest.mark.parametrize("name", IN_TRAINING)
def test_a_backward_that_the_kernel_cannot_do_is_left(name):
    call = heads(), heads(), heads(), torch.randn(LENGTH, LENGTH)
    assert not is_recognised(IN_TRAINING[name], trained(call, count=4))


def test_a_second_derivative_goes_through_it():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    call, found = (heads(), heads(), heads()), []
    for function in (compiled(attend), attend):
        given = trained(call)
        first = torch.autograd.grad(function(*given).square().sum(), given, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in first), given))
    assert FORWARD in firesteel.stats().library_ops
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
