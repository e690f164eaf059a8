import pytest
import torch
import torch.nn.functional as F

from tests.lowering.elements import trainable
from tests.lowering.tracing import assert_matches_eager


@pytest.mark.parametrize(
    ("layout", "dynamic"), [(torch.contiguous_format, True), (torch.channels_last, False)]
)
def test_group_norm(layout, dynamic):
    def norms(x, weight, bias):
        return F.silu(F.group_norm(x, 2, weight, bias)), F.group_norm(x, 6)

    x = torch.randn(3, 6, 4, 5).contiguous(memory_format=layout).requires_grad_()
    assert_matches_eager(norms, x, *trainable(6, 6), dynamic=dynamic, rtol=1e-4, atol=1e-4)
