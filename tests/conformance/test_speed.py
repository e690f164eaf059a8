"""How the timed sweep makes its calls and sums them up. Nothing here is timed."""

import torch

from tests.conformance import speed
from tests.conformance.cases import Call


def test_a_sample_grows_with_its_sizes_agreeing_and_its_values_in_range():
    table, rows = torch.linspace(2, 3, 12).view(4, 1, 3), torch.tensor([3, 0])
    x, dim, index = speed.enlarged(Call(torch.index_select, (table, 0, rows), {}), 5).args
    assert (x.shape, dim, index.shape) == ((20, 1, 15), 0, (10,))
    assert 2 <= x.min() <= x.max() <= 3 and {*index.tolist()} <= {0, 3}


def test_a_sample_that_cannot_grow_is_left_out():
    assert speed.realistic(Call(torch.reshape, (torch.ones(6), (2, 3)), {}), 1000) is None
    assert speed.realistic(Call(torch.zeros, (3,), {}), 1000) is None
    assert speed.realistic(Call(torch.neg, (torch.ones(2, 3),), {}), 1000).args[0].numel() > 6


def test_a_sample_that_is_large_already_does_not_grow():
    x = torch.ones(5, 5, 5, 5)
    assert speed.realistic(Call(torch.neg, (x,), {}), 1000).args[0].shape == x.shape


def test_only_slow_ops_that_take_long_enough_are_listed():
    times = {"slow": (1e-3, 4e-3), "quick": (4e-3, 1e-3), "view": (1e-6, 3e-5)}
    records = [
        {"case": name, "eager": eager, "ours": ours, "call": "", "fallbacks": []}
        for name, (eager, ours) in times.items()
    ]
    *table, total = speed.summary([*records, {"case": "none"}]).splitlines()
    assert [line.split()[1] for line in table[2:]] == ["slow"]
    assert total == "2 of 4 cases were timed: 1.00x eager, and 1 under 0.8x."
