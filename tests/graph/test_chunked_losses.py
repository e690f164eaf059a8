"""A head and its loss in chunks of rows: eager's results, and no tensor of the logits' size."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from firesteel import pipeline
from firesteel.graph.losses import chunks, log_probabilities
from firesteel.ir.plan import Allocate, Call
from firesteel.ir.target import Target
from firesteel.targets.choice import Triton
from tests.support import (
    assert_all_match_eager,
    assert_matches_eager,
    assert_raises_like_eager,
    assert_same,
    compiled,
    observed,
    recorded_results,
)

BATCH, TOKENS, DEPTH, CLASSES = 2, 12, 3, 80
INTERPRETED = {"target": "interpreter"}


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    monkeypatch.setattr(chunks, "FEWEST_LOGITS", 1)
    monkeypatch.setattr(chunks, "FEWEST_CLASSES", CLASSES - 16)
    for target in (Target, Triton):
        monkeypatch.setattr(target, "fewest_chunk_rows", 5)
    return recorded_results(monkeypatch, pipeline, "schedule")


def operands(tokens=TOKENS, dtype=torch.float32, grad=True):
    generator = torch.Generator().manual_seed(tokens)
    shapes = (BATCH, tokens, DEPTH), (CLASSES, DEPTH), (CLASSES,)
    floats = [torch.randn(s, generator=generator).to(dtype).requires_grad_(grad) for s in shapes]
    labels = torch.randint(CLASSES - 8, (BATCH, tokens), generator=generator)
    labels[0, 1:3] = -100
    return *floats, labels, torch.rand(CLASSES, generator=generator)


def whole_tensors(plans):
    """Count the buffers of about the logits' size that each plan allocates."""
    least = BATCH * (TOKENS - 1) * (CLASSES - 8)
    return [
        sum(
            isinstance(step, Allocate)
            and plan.hint(plan.buffers[step.buffer].view().numel) >= least
            for step in plan.steps
        )
        for plan in plans
    ]


def loops(plans):
    """Count the loops in each plan that has any."""
    counts = [sum(isinstance(s, Call) and s.op == "in_chunks" for s in p.steps) for p in plans]
    return [count for count in counts if count]


def entropy(z, y, **settings):
    return F.cross_entropy(z.reshape(-1, z.size(-1)), y.reshape(-1), **settings)


def picked(scores, y):
    return scores.gather(-1, y.clamp(min=0)[..., None]).squeeze(-1)


def by_hand(z, y, w):
    shifted = z - z.max(-1, keepdim=True).values
    return -picked(shifted - shifted.exp().sum(-1, keepdim=True).log(), y).mean()


def indexed(z, y, w):
    scores = z.flatten(0, 1).log_softmax(1)
    return -scores[torch.arange(len(scores)), y.flatten().clamp(min=-1)].mean()


def masked_mean(z, y, w):
    mask = y > 9
    return (entropy(z, y, reduction="none").view_as(y) * mask).sum() / mask.sum()


def preference(z, y, w):
    return -F.logsigmoid(0.1 * picked(z.log_softmax(-1), y).sum(1)).mean()


# From logits, labels and class weights. These have one number for a gradient.
EARLY = {
    "mean": lambda z, y, w: entropy(z, y),
    "sum": lambda z, y, w: entropy(z, y, reduction="sum") / (y >= 0).sum(),
    "shifted": lambda z, y, w: entropy(z[:, :-1].contiguous(), y[:, 1:]),
    "every other": lambda z, y, w: entropy(z[:, 1::2], y[:, ::2]),
    "capped": lambda z, y, w: entropy((z / 3).tanh() * 3, y),
    "ignored class": lambda z, y, w: entropy(z, y.clamp(min=0), ignore_index=0),
    "weighted and smoothed": lambda z, y, w: entropy(z, y, weight=w, label_smoothing=0.1),
    "classes second": lambda z, y, w: F.cross_entropy(z.transpose(1, 2)[..., :-1], y[:, 1:], w),
    "tokens first": lambda z, y, w: F.cross_entropy(z.permute(1, 2, 0), y.t()),
    "padded vocabulary": lambda z, y, w: entropy(z[..., :-8], y),
    "masked classes": lambda z, y, w: entropy(z.masked_fill(w < 0.1, -1e4), y),
    "penalty": lambda z, y, w: entropy(z, y) + z[:, 1:].square().mean(),
    "z-loss": lambda z, y, w: entropy(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "logsumexp": lambda z, y, w: (z.logsumexp(-1) - picked(z, y)).mean(),
    "one-hot": lambda z, y, w: -(z.log_softmax(-1) * F.one_hot(y.abs() % 9, CLASSES)).sum() / 7,
    "with accuracy": lambda z, y, w: (entropy(z, y), (z.argmax(-1) == y).float().mean()),
    "by hand": by_hand,
    "indexed": indexed,
    "masked mean": masked_mean,
    "perplexity": lambda z, y, w: entropy(z, y).exp(),
    "all ignored": lambda z, y, w: entropy(z, torch.full_like(y, -100)),
}
AGAIN = {
    "none": lambda z, y, w: entropy(z[:, :-1], y[:, 1:], reduction="none", weight=w),
    "two losses": lambda z, y, w: (entropy(z, y), z.logsumexp(-1).mean()),
    "preference": preference,
}


def with_head(loss):
    return lambda x, weight, bias, y, w: loss(F.linear(x, weight, bias), y, w)


@pytest.mark.parametrize("name", [*EARLY, *AGAIN])
def test_logits_are_never_whole(plans, name):
    loss = with_head((EARLY | AGAIN)[name])
    assert_matches_eager(loss, *operands(), options=INTERPRETED, rtol=1e-4, atol=1e-4)
    assert not any(whole_tensors(plans))
    assert len(loops(plans)) == (1 if name in EARLY else 2)


@pytest.mark.parametrize("name", ["weighted and smoothed", "none", "penalty"])
def test_any_number_of_rows(plans, name):
    calls = [operands(tokens) for tokens in (TOKENS, 3, 13)]
    loss = with_head((EARLY | AGAIN)[name])
    stats = assert_all_match_eager(loss, calls, dynamic=True, rtol=1e-4, atol=1e-4)
    assert stats.graphs == 1 and loops(plans) and not any(whole_tensors(plans))


def test_a_call_with_many_rows_is_compiled_again(plans):
    calls = [operands(2), operands(TOKENS)]
    assert_all_match_eager(with_head(EARLY["mean"]), calls, dynamic=True, options=INTERPRETED)
    assert loops(plans) == [1]


@pytest.mark.parametrize("target", ["llvm", "triton"])
def test_rows_that_do_not_divide(monkeypatch, plans, target):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    args = [
        x[:1].detach().requires_grad_(x.requires_grad) if len(x) == BATCH else x
        for x in operands(31)
    ]
    assert_matches_eager(with_head(EARLY["shifted"]), *args, options={"target": target})
    assert loops(plans) == [1]


def test_inference(plans):
    assert_matches_eager(with_head(EARLY["with accuracy"]), *operands(grad=False))
    assert loops(plans) == [1] and not any(whole_tensors(plans))


def test_tied_and_transposed_weights(plans):
    def loss(table, temperature, y):
        hidden = F.embedding(y.abs() % CLASSES, table.t()).flatten(0, 1).sin()
        return entropy(hidden @ table / temperature, y)

    _, weight, _, y, _ = operands()
    table = weight.detach().t().contiguous().requires_grad_()
    assert_matches_eager(loss, table, torch.tensor(0.7, requires_grad=True), y)
    assert loops(plans) == [1] and not any(whole_tensors(plans))


def test_soft_targets_and_a_frozen_head(plans):
    def loss(x, weight, teacher):
        return F.cross_entropy(F.linear(x, weight).flatten(0, 1), teacher.softmax(-1))

    x, weight, *_ = operands()
    teacher = torch.randn(BATCH * TOKENS, CLASSES)
    assert_matches_eager(loss, x, weight.detach(), teacher, options=INTERPRETED)
    assert loops(plans) == [1] and not any(whole_tensors(plans))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "head",
    [
        lambda x, weight: torch.einsum("btd,vd->btv", x[:, 1:], weight),
        lambda x, weight: F.linear(x[:, 1:], weight.detach()),
    ],
)
def test_a_head_that_is_traced_as_a_batch(plans, head, dynamic):
    x, weight, _, y, _ = operands()
    settings = {"options": INTERPRETED, "dynamic": dynamic}
    assert_matches_eager(lambda x, w, y: entropy(head(x, w), y[:, :-1]), x, weight, y, **settings)
    assert loops(plans) == [1] and not any(whole_tensors(plans))


def distilled(x, weight, bias, y, w):
    teacher = F.linear(x.detach().cos(), weight.detach()).softmax(-1)
    return F.kl_div(F.linear(x, weight, bias).log_softmax(-1), teacher, reduction="batchmean")


def low_rank(x, weight, bias, y, w):
    update = F.linear(F.linear(x, weight[:2]), weight[:, :2])
    return entropy(F.linear(x, weight.detach()) + 2 * update, y)


@pytest.mark.parametrize("loss", [distilled, low_rank])
def test_a_second_product_joins_the_loop(plans, loss):
    assert_matches_eager(loss, *operands(), options=INTERPRETED, rtol=1e-4, atol=1e-4)
    assert loops(plans) == [1] and not any(whole_tensors(plans))


def test_two_heads(plans):
    def loss(x, weight, bias, y, w):
        return entropy(F.linear(x, weight), y) + entropy(F.linear(x.sin(), weight, bias), y.flip(1))

    assert_matches_eager(loss, *operands(), options=INTERPRETED | {"reuse_blocks": False})
    assert loops(plans) == [2] and not any(whole_tensors(plans))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, w: (entropy(z, y), z.cumsum(-1).detach()),
        lambda z, y, w: entropy(z - z.mean((0, 1)), y),
        lambda z, y, w: entropy(z.roll(1, 1), y),
        lambda z, y, w: entropy(z * z.logsumexp(-1).mean(), y),
    ],
)
def test_logits_stay_whole_where_rows_meet(monkeypatch, plans, loss):
    monkeypatch.setattr(log_probabilities, "FEWEST_LOGITS", 1)
    settings = {"options": INTERPRETED, "rtol": 1e-4, "atol": 1e-4}
    assert_matches_eager(with_head(loss), *operands(), **settings)
    assert not loops(plans)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types_are_as_close_to_float64_as_eager(plans, dtype, autocast):
    def loss(x, weight, bias, y, w):
        with torch.autocast("cpu", dtype, enabled=autocast):
            logits = F.linear(x, weight, bias)
            return entropy(logits if logits.dtype is torch.float64 else logits.float(), y) * 1000

    args = operands(200, torch.float32 if autocast else dtype)
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in args]
    exact, eager, ours = (
        torch.cat([x.double().flatten() for x in observed(fn, given)[-3:]])
        for fn, given in ((loss, wide), (loss, args), (compiled(loss), args))
    )
    assert (ours - exact).norm() < 1.5 * (eager - exact).norm()
    # Gradients in float16 would underflow before the caller's scale reached them.
    assert len(loops(plans)) == (2 if dtype is torch.float16 else 1)


def returning_logits(x, weight, bias, y, w):
    logits = F.linear(x, weight, bias).tanh() * 3
    return entropy(logits[:, :-1], y[:, 1:]), logits, x.cos()


@pytest.mark.parametrize("dynamic", [False, True])
def test_returned_logits_may_have_a_gradient_or_be_overwritten(plans, dynamic):
    ours = compiled(returning_logits, dynamic)
    for used in ([0], [0, 1, 2], [1], [2], [0, 2]):
        found = []
        for fn in (ours, returning_logits):
            args = operands()
            results = fn(*args)
            total = sum(results[at].square().sum() for at in used)
            if 1 not in used:
                results[1].detach().zero_()
            total.backward(retain_graph=True)
            total.backward()
            found.append([*results, *(x.grad for x in args[:3])])
        assert_same(*found, rtol=1e-4, atol=1e-3)
    # The last plan is that of the backward for logits without a gradient.
    assert sum(whole_tensors(plans)) == 1 and not loops(plans[-1:]) and loops(plans) == [1, 1]


def test_a_bad_label_raises(plans):
    bad = copy.deepcopy(good := operands())
    bad[3][1, -1] = CLASSES
    assert_raises_like_eager(with_head(EARLY["mean"]), good, bad)
    assert loops(plans)


@pytest.mark.parametrize("loss", [returning_logits, with_head(AGAIN["none"])])
def test_a_second_compile_finds_the_loop_on_disk(plans, loss):
    for hits in (0, 1):
        stats = assert_matches_eager(loss, *operands(), rtol=1e-4, atol=1e-4)
        assert stats.cache_hits == hits
    assert loops(plans)


@pytest.mark.parametrize("loss", [returning_logits, with_head(AGAIN["two losses"])])
def test_compiled_autograd(loss):
    ours, eager = operands(), operands()
    result = compiled(loss, **INTERPRETED)(*ours)[0]
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        result.backward()
    loss(*eager)[0].backward()
    torch.testing.assert_close(*([x.grad for x in args[:3]] for args in (ours, eager)))


def test_inputs_that_the_call_updates(plans):
    def loss(x, weight, bias, y, w):
        result = entropy(F.linear(x, weight, bias) * w[0].clone(), y.clone())
        w.add_(1), y.zero_()
        return result

    assert_matches_eager(loss, *operands(), options={"check_kernels": True})
    assert loops(plans) == [1]


def test_a_checkpoint_keeps_no_gradient(plans):
    def loss(*args):
        return checkpoint(with_head(EARLY["mean"]), *args, use_reentrant=False)

    assert_matches_eager(loss, *operands(), options=INTERPRETED)
    assert loops(plans) == [1, 1] and not any(whole_tensors(plans))
