import math

import pytest
import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.ir.body import Body
from firesteel.ir.interpret import run_kernel
from firesteel.ir.kernel import Access, Instr, Kernel
from firesteel.ir.value import lift
from firesteel.lowering.philox import philox
from tests.lowering.samples import transposed
from tests.support import assert_raises_like_eager, compiled

COUNT = 20_001


def seeded(fn, *args, seed=0):
    torch.manual_seed(seed)
    return fn(*args)


def test_philox_gives_its_published_answer():
    body = Body()
    digits_of_pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    words = [lift(body, word, torch.int32) for word in digits_of_pi]
    for at, word in enumerate(philox(words[:4], words[4:])):
        body.add(Instr("store", torch.int32, (word.position,), Access("out", at)))
    out = torch.empty(4, dtype=torch.int32)
    run_kernel(Kernel((), (), tuple(body.instrs), out.device), out)
    assert out.view(torch.uint32).tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_distributions():
    def drawn(x):
        return [
            torch.rand(COUNT),
            torch.rand_like(x, dtype=torch.bfloat16),
            torch.randn_like(x),
            torch.randn(COUNT, dtype=torch.float64),
            torch.randint(-3, 4, (COUNT,)),
            torch.bernoulli(x * 0.3),
            x.clone().bernoulli_(0.9),
            x.clone().uniform_(-2, 5),
            x.clone().exponential_(4),
            torch.normal(x * 3, x * 2),
        ]

    x = torch.ones(COUNT)
    ours, theirs = seeded(compiled(drawn), x), seeded(drawn, x)
    assert not firesteel.stats().fallback_ops
    for got, want in zip(ours, theirs, strict=True):
        assert got.dtype is want.dtype
        # Kolmogorov and Smirnov's test, at a level of one in 100,000.
        a, b = got.double().sort().values, want.double().sort().values
        gap = torch.searchsorted(a, b, right=True) - torch.searchsorted(b, b, right=True)
        assert gap.abs().max() < 2.5 * math.sqrt(2 * COUNT)
    assert ours[1].max() < 1
    assert ours[4].unique().tolist() == list(range(-3, 4))
    # Neither two ops, nor the four words of one call, are related.
    rows = torch.stack([draw[:20_000].float() for draw in ours]).view(-1, 5_000)
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.07
    assert len(ours[2].abs().unique()) > 19_900


def test_a_seed_reproduces_a_run_and_compiling_draws_nothing():
    pair = compiled(lambda x: (torch.rand_like(x), torch.rand_like(x)), dynamic=True)
    for x in (transposed(3, 7), transposed(2, 5)):
        first, later, again = seeded(pair, x), pair(x), seeded(pair, x)
        torch.testing.assert_close(first, again, rtol=0, atol=0)
        assert first[0].stride() == x.stride()
        assert len(torch.stack([*first, *later]).unique()) == 4 * x.numel()
    assert firesteel.stats().graphs == 1


def test_tiny_tensors():
    drawn = compiled(lambda: [torch.rand(shape) for shape in [(), (0, 2), (1,), (5,)]])()
    assert [x.shape for x in drawn] == [(), (0, 2), (1,), (5,)]
    values = torch.cat([x.flatten() for x in drawn])
    assert len(values.unique()) == 7 and values.min() > 0 and values.max() < 1


@pytest.mark.parametrize("recomputes", [False, True])
def test_forward_and_backward_share_a_mask(recomputes):
    def layer(x):
        return dropout(x * x, 0.25)

    def model(x):
        return checkpoint(layer, x, use_reentrant=False) if recomputes else layer(x)

    x = torch.full((COUNT,), 3.0, requires_grad=True)
    y = seeded(compiled(model), x)
    state = torch.get_rng_state()
    y.sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    assert y.unique().tolist() == [0, 12]
    assert abs((y == 0).float().mean() - 0.25) < 0.015
    torch.testing.assert_close(x.grad, y * 2 / 3)
    assert not firesteel.stats().fallback_ops


def test_dropping_all_or_nothing():
    def dropped(x):
        return [torch.native_dropout(x, *how) for how in [(0, True), (1, True), (0.5, False)]]

    x = torch.tensor([1, -2, torch.inf])
    torch.testing.assert_close(compiled(dropped)(x), dropped(x), equal_nan=True)


def test_instances_of_a_reused_block_differ():
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            noise = torch.rand_like(x)
            return super().forward(x).tanh() + noise, noise

    layers = torch.nn.ModuleList([Noisy(8, 8) for _ in range(4)])

    def model(x):
        noises = []
        for layer in layers:
            x, noise = layer(x)
            noises.append(noise)
        return x, noises

    with torch.no_grad():
        _, noises = seeded(compiled(model), torch.ones(2, 8))
    assert firesteel.stats().unique_blocks < firesteel.stats().blocks
    assert len(torch.stack(noises).unique()) == 4 * 16


def test_eager_random_gives_eagers_numbers():
    def drawn(x):
        recomputed = checkpoint(dropout, x, 0.5, use_reentrant=False)
        return dropout(x, 0.3), recomputed, torch.randn_like(x), torch.randint(9, (5,))

    x = transposed(5, 7).requires_grad_()
    torch.testing.assert_close(seeded(compiled(drawn, eager_random=True), x), seeded(drawn, x))


def test_a_chance_above_one_raises():
    assert_raises_like_eager(lambda p: p.bernoulli(), (torch.ones(3),), (torch.full((3,), 1.5),))
