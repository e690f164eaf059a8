"""A frozen model's large arena is kept between calls."""

import gc

import torch
from torch import nn

import firesteel
from firesteel.runtime import arenas
from tests.support import compiled, recorded_results

SIZE = arenas.KEPT_FROM_BYTES


def test_an_arena_is_lent_to_one_call_at_a_time():
    kept = arenas.KeptArenas()
    first, second = kept.lend(SIZE), kept.lend(SIZE)
    addresses = {first.data_ptr(), second.data_ptr()}
    del first, second
    again = [kept.lend(SIZE), kept.lend(SIZE)]
    assert len(addresses) == 2 and {x.data_ptr() for x in again} == addresses
    del again
    assert len(kept.lend(2 * SIZE)) == 2 * SIZE


@torch.no_grad()
def test_it_is_made_once_and_freed_with_the_code(monkeypatch):
    monkeypatch.setattr(arenas, "KEPT_FROM_BYTES", 1 << 16)
    made = recorded_results(monkeypatch, arenas, "empty_bytes")
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 3))
    ours = compiled(model.eval(), freeze=True)
    for x in torch.randn(3, 1, 3, 40, 40):
        torch.testing.assert_close(ours(x), model(x), atol=1e-4, rtol=1e-4)
    assert len(made) == 1
    del ours
    torch.compiler.reset(), firesteel.reset(), gc.collect()
    assert not arenas._shared
