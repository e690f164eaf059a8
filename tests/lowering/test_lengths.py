import math

import torch
from torch.linalg import vector_norm

from tests.lowering.tracing import assert_matches_eager


def test_every_order():
    def norms(x):
        return [vector_norm(x, order, dim=1) for order in (0, 1, 2, 3, -1.5, math.inf, -math.inf)]

    x = torch.randn(4, 19)
    x[0, 0], x[1, 1], x[2, 2] = 0, math.nan, math.inf
    assert_matches_eager(norms, x)


def test_the_length_of_one_element_does_not_overflow():
    assert_matches_eager(lambda x: vector_norm(x, dim=1), torch.full((3, 1), -1e30))


def test_distances_and_rescaling():
    def ops(x, y, gain):
        return torch.dist(x, y[0], 3), x.renorm(2, 0, 2.0), torch._weight_norm(x, gain, 0)

    tensors = torch.randn(4, 6), torch.randn(3, 6), torch.randn(4, 1)
    assert_matches_eager(ops, *[x.requires_grad_() for x in tensors])


def test_the_norms_of_a_list_and_of_pairs():
    def ops(x, y):
        return (
            torch._foreach_norm([x, y]),
            torch._foreach_norm([x, y], math.inf),
            torch.cdist(x, y, 1),
        )

    assert_matches_eager(ops, torch.randn(2, 4, 6), torch.randn(3, 6), dynamic=True)
