"""Inputs that are updated in place, and that overlap other inputs differently in each call."""

import pytest
import torch
from torch import nn

import firesteel
from tests.regions.support import WIDTH, stack

# The rows of one tensor that are updated, and those that are then read. None is another tensor.
CALLS = {
    "moves": [(slice(at, at + 1), slice(0, 3)) for at in range(3)],
    "comes to overlap": [
        (slice(0, 1), None),
        (slice(0, 1), slice(1, 4)),
        (slice(2, 3), slice(1, 4)),
    ],
    "stops overlapping": [
        (slice(1, 2), slice(1, 4)),
        (slice(0, 1), slice(1, 4)),
        (slice(1, 2), None),
    ],
}


def update_then_read(updated, read):
    updated.add_(1)
    return read * 2


def compare(compiled, function, calls):
    seen = []
    for run in (compiled, function):
        memory, other = torch.arange(4.0 * WIDTH).view(4, WIDTH) / 9, torch.ones(3, WIDTH)
        results = [run(memory[a], other if b is None else memory[b]) for a, b in calls]
        seen.append((results, memory))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize(("calls", "dynamic"), [*((x, None) for x in CALLS), ("moves", True)])
def test_each_call_has_eagers_effect(calls, dynamic):
    compiled = torch.compile(update_then_read, backend="firesteel", fullgraph=True, dynamic=dynamic)
    compare(compiled, update_then_read, CALLS[calls])


@pytest.mark.parametrize("inside", [False, True])
@torch.no_grad()
def test_around_and_inside_layers_that_share_a_trace(inside):
    def body(block, updated, read):
        return block.linear(update_then_read(updated, read) if inside else read)

    def loop(model, updated, read):
        read = read if inside else update_then_read(updated, read)
        return [layer(updated, read) for layer in model.layers]

    model = stack(body, loop, depth=2)
    compare(firesteel.compile(model, backend="firesteel"), model, CALLS["comes to overlap"])


@torch.no_grad()
def test_a_layer_comes_to_be_given_a_view_of_its_own_buffer():
    def body(block, x):
        return block.linear(update_then_read(block.memory, x))

    seen = []
    for wrap in (firesteel.compile, lambda model: model):
        model = stack(body, lambda m, x: [f(x) for f in m.layers], 2, memory=torch.zeros(2, WIDTH))
        run = wrap(model)
        seen.append([run(x) for x in (torch.ones(1, WIDTH), model.layers[1].memory[1:])])
    torch.testing.assert_close(*seen)


def test_views_that_stay_apart_need_no_recompile():
    compiled = torch.compile(update_then_read, backend="firesteel", fullgraph=True)
    calls = [(slice(0, 1), None), (slice(0, 1), slice(1, 4)), (slice(3, 4), slice(0, 3))]
    compare(compiled, update_then_read, calls)
    assert firesteel.stats().graphs == 1


@torch.no_grad()
def test_an_interrupt_in_the_guard_reaches_the_caller(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    compiled = torch.compile(update_then_read, backend="firesteel")
    updated, read = nn.Parameter(torch.zeros(2)), torch.ones(2)
    compiled(updated, read)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(nn.Parameter, "untyped_storage", interrupted)
        compiled(updated, read)
    compiled(updated, read)
    assert (updated.tolist(), firesteel.stats().graphs) == ([2, 2], 1)


def test_inputs_that_share_memory_but_no_storage():
    compiled = torch.compile(lambda a, b: a.add_(1) * b, backend="firesteel")
    array = torch.ones(5, 2).numpy()
    left, right, lower = map(torch.from_numpy, (array[:4, 0], array[:4, 1], array[1:, 0]))
    assert compiled(left, right).tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="share memory but no storage"):
        compiled(left, lower)
