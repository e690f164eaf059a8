import torch

from tests.lowering.tracing import Lowered, assert_all_match_eager, assert_matches_eager


def test_ranges_and_constants():
    def make(x):
        spaced = [torch.linspace(-3, 10, steps) for steps in (0, 1, 2, 50)]
        spaced += [torch.linspace(-3.7, 100, 9, dtype=torch.int32), torch.logspace(-1, 2, 7, 3)]
        ranges = torch.arange(0, 1, 0.1), torch.arange(9, -4, -3), torch.eye(3, 5, dtype=torch.bool)
        return *spaced, *ranges, torch.full_like(x.t(), 2), x.new_zeros(2, 3)

    assert_matches_eager(make, torch.ones(3, 4))


def test_sizes_and_ends_known_at_run_time():
    def make(x):
        return torch.linspace(0, x.shape[0], 4), torch.eye(x.shape[0])

    stats = assert_all_match_eager(make, [(torch.ones(n),) for n in (5, 8)], dynamic=True)
    assert stats.graphs == 1


def test_a_constant_is_fresh_on_every_call():
    f = Lowered(lambda x: (torch.tensor([1.0, 2.0]), x + 1))
    f(torch.ones(1))[0].zero_()
    assert f(torch.ones(1))[0].tolist() == [1, 2]
