"""An optimizer's `foreach` step repeats by layer once its lists are taken apart."""

import copy

import pytest
import torch
from torch import nn

import firesteel


@pytest.mark.slow
@pytest.mark.parametrize("clips", [False, True])
def test_a_step_of_adamw_shares_blocks_and_gives_eagers_weights(clips):
    ours = nn.Sequential(*[nn.Linear(3, 3) for _ in range(8)])
    models = ours, copy.deepcopy(ours)
    optimizers = [torch.optim.AdamW(x.parameters(), lr=0.1, foreach=True) for x in models]

    def step(model, optimizer):
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        optimizer.step()

    for run, model, optimizer in zip(
        (torch.compile(step, backend="firesteel"), step), models, optimizers
    ):
        torch.manual_seed(0)
        for _ in range(2):
            for weight in model.parameters():
                weight.grad = torch.randn_like(weight)
            run(model, optimizer)
    torch.testing.assert_close(*[model.state_dict() for model in models])
    assert firesteel.stats().blocks > firesteel.stats().unique_blocks


def test_lists_that_read_each_other_keep_their_order():
    def shifted(xs):
        for _ in range(2):
            torch._foreach_add_(xs[1:], [x * 0.5 for x in xs[:-1]])
            torch._foreach_mul_(xs, 0.5)

    ours = [torch.full((2,), float(at)) for at in range(17)]
    eager = copy.deepcopy(ours)
    torch.compile(shifted, backend="firesteel")(ours), shifted(eager)
    torch.testing.assert_close(ours, eager)
