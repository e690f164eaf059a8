import pytest
import torch

from firesteel._compat.machine import instruction_set
from tests.lowering.tracing import Lowered

pytestmark = pytest.mark.skipif(
    instruction_set() not in ("avx2", "avx512"), reason="the kernel is for AVX2 and AVX-512"
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
def test_ties_zeros_and_nan_keep_eagers_order(dim, descending, dtype):
    def ordered(x):
        return tuple(x[1:].sort(dim=dim, descending=descending, stable=True))

    torch.manual_seed(0)
    special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-40, -2, 3])
    ours = Lowered(ordered, dynamic=True)
    for sizes in [(4, 3, 5), (70, 2, 300)]:
        x = special[torch.randint(len(special), sizes)].to(dtype)
        (values, positions), (wanted, wanted_positions) = ours(x), ordered(x)
        assert torch.equal(positions, wanted_positions) and values.stride() == wanted.stride()
        assert torch.equal(values.nan_to_num().signbit(), wanted.nan_to_num().signbit())
        torch.testing.assert_close(values, wanted, atol=0, rtol=0, equal_nan=True)
    assert not ours.stats.fallback_ops


def test_an_empty_tensor_and_integers():
    for x, fallbacks in ((torch.ones(3, 0), 0), (torch.tensor([2**40 + 1, 2**40]), 1)):
        ours = Lowered(lambda x: x.sort()[0])
        assert torch.equal(ours(x), x.sort()[0]) and len(ours.stats.fallback_ops) == fallbacks
