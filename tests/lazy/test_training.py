import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import firesteel
from firesteel import lazy
from firesteel.lazy import materialize, metrics, sync, to_lazy


def train(model, wrap, steps, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, **settings)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    model = wrap(model)
    torch.manual_seed(1)
    losses, compiles = [], []
    for _ in range(steps):
        loss = model(wrap(torch.randn(4, 2, 3, 3))).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=settings.get("foreach"))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        sync()
        losses.append(loss.item())
        compiles.append(metrics().compiles)
    return losses, compiles


@pytest.mark.parametrize("foreach", [False, True])
def test_training_follows_eager_and_stops_compiling(foreach):
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(18, 3, bias=False)]
    if not foreach:
        layers[:0] = nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), nn.ReLU(True), nn.Dropout()
    model = nn.Sequential(*layers)
    twin = copy.deepcopy(model)
    want, _ = train(twin, lambda x: x, 6, foreach=foreach)
    got, compiles = train(model, to_lazy, 6, foreach=foreach)
    assert got == pytest.approx(want, rel=1e-4)
    assert compiles == [1, 2, 2, 2, 2, 2]
    assert not metrics().fallbacks
    assert_close(materialize(model).state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


def test_tied_weights_stay_tied_through_copies_and_checkpoints():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    want = copy.deepcopy(model.state_dict())
    twin = copy.deepcopy(to_lazy(model))
    assert model[0].weight is model[1].weight
    assert twin[0].weight is twin[1].weight
    assert isinstance(twin[0].weight, nn.Parameter)
    model.load_state_dict({name: torch.zeros_like(x) for name, x in want.items()})
    assert not materialize(model[1].weight).any()
    torch.save(twin.state_dict(), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), want)


def test_gradients_reach_a_plain_tensor():
    x = torch.arange(3.0, requires_grad=True)
    to_lazy(x * 2).square().sum().backward()
    assert type(x.grad) is torch.Tensor
    assert x.grad.tolist() == [0, 8, 16]


def test_a_model_may_branch_on_its_data():
    def halve(x):
        steps = 0
        while x.sum() > 1:
            x, steps = x / 2, steps + 1
        return x.tolist(), steps

    x = torch.arange(6.0)
    assert halve(to_lazy(x)) == halve(x)
    assert metrics().compiles == 2


def test_inference_mode_records_the_same_work():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Flatten(0), nn.Softmax(0))
    x = torch.randn(2, 3)
    want = model(x).detach()
    to_lazy(model)
    seen = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(materialize(model(to_lazy(x))), want)
        seen.append(metrics(reset=True))
    assert seen[0].recorded == seen[1].recorded
    assert (seen[1].fallbacks, seen[1].compiles) == ({}, 0)


def test_repeated_layers_share_a_block_and_the_disk_cache_serves_it():
    layers = (m for _ in range(6) for m in (nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()))
    model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 4)
    want = model(x)
    assert_close(materialize(to_lazy(model)(x)), want)
    cold = firesteel.stats()
    assert cold.unique_blocks < cold.blocks
    firesteel.reset()
    assert_close(lazy.materialize(model(x)), want)
    assert (firesteel.stats().cache_hits, firesteel.stats().cache_misses) == (cold.cache_misses, 0)


def test_a_recurrent_module_and_its_gradients_can_be_made_lazy():
    model, x = nn.RNN(2, 2, bias=False), torch.randn(1, 2)
    model(x)[0].sum().backward()
    want = 2 * model.weight_ih_l0.grad
    to_lazy(model)(x)[0].sum().backward()
    assert_close(materialize(model).weight_ih_l0.grad, want)


def test_a_weight_keeps_its_hooks_when_it_becomes_lazy_and_plain():
    model, seen = nn.Linear(2, 1), []
    doubling = model.bias.register_hook(lambda gradient: gradient * 2)
    model.bias.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.item()))
    for convert in (to_lazy, materialize):
        convert(model)(convert(torch.ones(2))).backward()
    doubling.remove()
    model(torch.ones(2)).backward()
    assert seen == [2, 4, 5]
