import math

import pytest
import torch

from firesteel.graph import attention
from firesteel.runtime.attention import hides_later_keys
from tests.support import assert_all_match_eager

FLASH = "aten._scaled_dot_product_flash_attention_for_cpu.default"
LOWEST = torch.finfo(torch.float32).min
LENGTH = 6


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(attention, "SHORTEST", LENGTH)
    monkeypatch.setattr(attention, "FEWEST_SCORES", 0)


def heads(length=LENGTH, width=4):
    return torch.randn(2, length, 3, width).transpose(1, 2)


def is_recognised(fn, *calls, **settings):
    return FLASH in assert_all_match_eager(fn, calls, **settings).library_ops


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
def test_results_are_eagers_for_masked_rows_and_odd_values(name):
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
    assert is_recognised(attend, *calls)


def test_only_keys_that_are_hidden_are_skipped():
    def attend(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    causal = torch.full((LENGTH, LENGTH), LOWEST).triu(1)
    leaky = causal.clone().index_fill(0, torch.tensor(2), 0)
    q, k, v = heads(), heads(), heads()
    calls = [(q, k, v, causal), (q, k, v, leaky), (q, k, spoiled(v, math.nan), causal)]
    assert is_recognised(attend, *calls)
    answers = [hides_later_keys(bias[None, None], *rest, 1.0) for *rest, bias in calls]
    assert answers == [True, False, False]


def test_three_dims_shared_keys_and_any_length():
    def attend(q, k, v, bias):
        scores = torch.bmm(q[0], k[0]) * 0.3 + bias
        shared = torch.nn.functional.dropout((q @ k[:, :1]).softmax(3), 0.5, training=False)
        return scores.softmax(-1).bmm(v[0]), (shared @ v[:, :1]).transpose(1, 2).flatten(2)

    calls = [(heads(n), heads(n).mT.contiguous(), heads(n), torch.randn(n, 1)) for n in (7, 9, 2)]
    stats = assert_all_match_eager(attend, calls, dynamic=True)
    assert stats.library_ops[FLASH] == 2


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
