import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_eager, compiled


def stem(x, w):
    return F.max_pool2d(F.conv2d(x, w).relu(), 3, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_come_from_a_mask_and_narrow_indices(dynamic):
    x, w = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 1, 1)
    x[0, 0, 2, 2] = torch.nan
    assert_matches_eager(stem, x.requires_grad_(), w.requires_grad_(), dynamic=dynamic)


@pytest.mark.parametrize(("side", "indices"), [(9, torch.int16), (200, torch.int32)])
def test_what_is_saved(side, indices):
    x, w = torch.randn(1, 1, side, side), torch.randn(2, 1, 1, 1, requires_grad=True)
    result = compiled(stem)(x, w)
    saved = result.grad_fn.saved_tensors
    assert [t.dtype for t in saved if t.shape[1] == 2] in (
        [torch.bool, indices],
        [indices, torch.bool],
    )
