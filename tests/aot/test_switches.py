"""torch's global switches, set inside a compiled function."""

import pytest
import torch

from firesteel import pipeline
from tests.support import compiled


@pytest.fixture(autouse=True)
def mode_restored():
    yield
    torch.set_default_dtype(torch.float32)
    torch.backends.cuda.enable_flash_sdp(True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("training", [False, True])
def test_the_mode_holds_between_the_switches(training):
    def function(x):
        for _ in range(3):
            x = (x @ x).sin()
        torch.use_deterministic_algorithms(True)
        blank = torch.empty_like(x)
        torch.use_deterministic_algorithms(False)
        # In deterministic mode this raises.
        return x.put(torch.tensor([0]), x[1, :1]), blank.isnan()

    x = torch.eye(3, requires_grad=training)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_mode_that_is_left_on_stays_on():
    def function(x):
        torch.use_deterministic_algorithms(True)
        return x.sin()

    x = torch.zeros(3, requires_grad=True)
    out = compiled(function)(x)
    assert torch.are_deterministic_algorithms_enabled()
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [1, 1, 1]


def test_kernels_ahead_of_switching_it_off_are_deterministic(monkeypatch):
    def function(x):
        y = x + 1
        torch.use_deterministic_algorithms(False)
        return y

    def watched(graph, job, compile_graph=pipeline.compile_graph):
        modes.append(torch.are_deterministic_algorithms_enabled())
        return compile_graph(graph, job)

    modes = []
    monkeypatch.setattr(pipeline, "compile_graph", watched)
    torch.use_deterministic_algorithms(True)
    compiled(function)(torch.ones(3))
    assert modes == [True] and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("write", "read", "values"),
    [
        (torch.set_default_dtype, torch.get_default_dtype, (torch.float32, torch.float64)),
        (torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode, (0, 2)),
        (
            torch.backends.cuda.enable_flash_sdp,
            torch.backends.cuda.flash_sdp_enabled,
            (True, False),
        ),
    ],
)
def test_every_call_sets_the_switch_where_eager_does(write, read, values):
    before, after = values

    def function(x):
        early = x / 3
        write(after)
        return early, x / 3

    ours, x = compiled(function), torch.arange(3)
    want = function(x)
    for _ in range(2):
        write(before)
        torch.testing.assert_close(ours(x), want)
        assert read() == after
