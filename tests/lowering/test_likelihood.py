import torch
from torch.nn.functional import cross_entropy, nll_loss

from tests.lowering.samples import floats, integers, leaf, transposed
from tests.lowering.tracing import (
    assert_all_match_eager,
    assert_matches_eager,
    assert_raises_like_eager,
)


def test_reductions_weights_and_ignored_targets():
    def losses(x, target, weight, image, labels):
        return (
            cross_entropy(x, target),
            nll_loss(x, target, weight, reduction="none"),
            nll_loss(x[0], target[0], weight, reduction="none"),
            nll_loss(image, labels, weight, ignore_index=2, reduction="sum"),
        )

    x, target = transposed(4, 5).requires_grad_(), torch.tensor([4, -100, 0, 4])
    assert_matches_eager(losses, x, target, floats(5), leaf(2, 5, 3, 1), integers(0, 5, 2, 3, 1))


def test_a_mean_of_nothing_is_nan_with_no_gradient():
    def losses(x, target):
        return nll_loss(x, target), nll_loss(x[:0], target[:0])

    assert_matches_eager(
        losses, torch.full((2, 3), -torch.inf).requires_grad_(), torch.full((2,), -100)
    )


def test_dynamic_sizes():
    calls = [(floats(n, c), integers(0, c, n)) for n, c in [(3, 5), (20, 33)]]
    stats = assert_all_match_eager(lambda x, y: cross_entropy(x, y), calls, dynamic=True)
    assert stats.graphs == 1


def test_a_target_out_of_range_raises():
    good, bad = ((floats(2, 3), torch.tensor([0, last])) for last in (2, 3))
    assert_raises_like_eager(lambda x, y: nll_loss(x, y), good, bad)
