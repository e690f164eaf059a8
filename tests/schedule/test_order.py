"""Steps are ordered, and dead buffers kept, so that the peak is low."""

import pytest
import torch

from firesteel import pipeline
from firesteel.ir.plan import Allocate, Release
from firesteel.schedule import memory, order
from tests.support import assert_matches_eager, recorded_results


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(order, "LEAST_GAIN", 1)
    monkeypatch.setattr(memory, "_NEGLIGIBLE", 1)
    return recorded_results(monkeypatch, pipeline, "schedule")


def most_elements_held(plan):
    held, most = {}, 0
    for step in plan.steps:
        if isinstance(step, Allocate):
            held.pop(step.reuses, None)
            held[step.buffer] = plan.buffers[step.buffer].view().numel
        for name in step.names if isinstance(step, Release) else ():
            held.pop(name, None)
        most = max(most, sum(held.values()))
    return most


def test_a_large_result_is_used_up_before_the_next_is_made(plans):
    def branches(x, ups, down):
        wide = [x @ up for up in ups]
        return [each @ down for each in wide]

    x, ups, down = torch.randn(8, 4), [torch.randn(4, 64) for _ in range(4)], torch.randn(64, 2)
    settings = {"options": {"reuse_blocks": False}, "rtol": 1e-4, "atol": 1e-4}
    assert_matches_eager(branches, x, ups, down, **settings)
    assert most_elements_held(plans[0]) < 2 * 8 * 64


def test_reads_stay_ahead_of_an_update_and_draws_in_order(plans):
    def update(x, up, down):
        first, second = x @ up + torch.rand(8, 64), x @ up.flip(0) + torch.rand(8, 64)
        x.add_(1)
        return second @ down, first @ down, x @ up

    def seeded(fn, *args):
        torch.manual_seed(0)
        return fn(*(x.clone() for x in args))

    args = torch.randn(8, 4), torch.randn(4, 64), torch.randn(64, 2)
    ours = torch.compile(update, backend="firesteel", options={"eager_random": True})
    torch.testing.assert_close(seeded(ours, *args), seeded(update, *args), rtol=1e-4, atol=1e-4)


def test_a_dead_buffer_does_not_wait_through_the_peak(plans):
    def chain(x, a, b, c, d, e):
        return x @ a @ b @ c @ d @ e

    shapes = (8, 4), (4, 32), (32, 4), (4, 64), (64, 4), (4, 32)
    settings = {"options": {"reuse_blocks": False}, "rtol": 1e-3, "atol": 1e-2}
    assert_matches_eager(chain, *map(torch.randn, shapes), **settings)
    assert most_elements_held(plans[0]) <= 8 * (64 + 4 + 4)
