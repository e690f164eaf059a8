"""`explain` leaves everything as it was."""

import copy

import numpy
import pytest
import torch
from torch import nn

import firesteel


def test_a_training_step_is_undone(cache_dir):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model[0].weight.grad = gradient = torch.ones(4, 4)
    losses = []

    def step(x):
        loss = model(x.mul_(2)).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        return loss

    x = torch.randn(3, 4)
    pending = (model[0].weight ** 2).sum()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    stats = firesteel.stats()

    report = firesteel.explain(step, x)

    assert report.flops == 2 * (2 * 3 * 4 * 4)
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert model[0].bias.grad is None
    assert not losses
    assert not optimizer.state
    assert firesteel.stats() == stats
    assert not cache_dir.exists()
    pending.backward()


class Counter:
    calls = 0


def test_what_cannot_be_undone_happens_once(tmp_path):
    log, numbers, array, op_calls = tmp_path / "log", iter(range(9)), numpy.zeros(1), iter(range(9))

    @torch.library.custom_op("explained::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        return x + next(op_calls)

    counted.register_fake(torch.empty_like)

    @torch.compiler.disable
    def note():
        with log.open("a") as file:
            file.write(f"call {next(numbers)}")
        Counter.calls += 1
        array[0] += numpy.random.rand()

    def f(x):
        note()
        return counted(x.sin())

    drawn = numpy.random.get_state()[1:3]
    firesteel.explain(f, torch.ones(2))
    assert (log.read_text(), next(numbers), next(op_calls)) == ("call 0", 1, 1)
    assert (Counter.calls, array[0]) == (0, 0)
    numpy.testing.assert_equal(numpy.random.get_state()[1:3], drawn)


def test_timing_a_block_again_leaves_the_call_as_it_is():
    seen = bytearray()

    @torch.compiler.disable
    def note(x):
        seen.extend(x.byte().tolist())

    def f(x):
        note(x.add_(1))
        note(x.add_(1))

    firesteel.explain(f, torch.zeros(1))
    assert list(seen) == [1, 2]


def test_the_graph_behind_an_argument_is_left_alone():
    leaf = torch.ones(3, requires_grad=True)
    x = leaf.exp()
    firesteel.explain(lambda x: x.mul_(2).sin(), x)
    assert leaf.grad is None
    x.sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.detach().exp())


def test_state_is_restored_when_the_call_raises():
    def failing(x, indices):
        return x.add_(1)[indices]

    x = torch.zeros(3)
    with pytest.raises(IndexError):
        firesteel.explain(failing, x, torch.tensor([7]))
    assert not x.any()


def test_compiled_code_is_neither_dropped_nor_crowded_out():
    def inner(x):
        torch._dynamo.graph_break()
        return x.cos()

    def f(x):
        return inner(x.sin())

    graphs = []
    compiled = torch.compile(f, backend=lambda gm, inputs: graphs.append(inputs) or gm)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        assert firesteel.explain(f, torch.ones(2)).graphs == 2
        compiled(torch.ones(3))
        assert firesteel.explain(compiled, torch.ones(4)).graphs == 2
        compiled(torch.ones(3))
    # Two graphs, with no size made dynamic by what `explain` saw.
    assert [[type(x) for x in inputs] for inputs in graphs] == [[torch.Tensor]] * 2


@pytest.mark.parametrize("compile", [torch.compile, firesteel.compile])
def test_a_compiled_model_is_explained_as_the_model(compile):
    model = compile(nn.Sequential(nn.Linear(4, 2)), backend="firesteel")
    with torch.no_grad():
        assert firesteel.explain(model, torch.ones(3, 4)).modules["0"].forward.flops == 48
    assert firesteel.stats().graphs == 0
