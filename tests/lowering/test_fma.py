import torch
from torch._inductor.inductor_prims import fma

from tests.lowering.tracing import assert_matches_eager


def test_the_multiply_add_that_optimisers_are_traced_into():
    assert_matches_eager(lambda a, b: fma(a, b[:1], b), torch.randn(9), torch.randn(9))
    assert_matches_eager(fma, *[torch.randint(9, (5,)) for _ in "abc"])
