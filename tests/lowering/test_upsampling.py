import torch
from torch.nn.functional import interpolate

from tests.lowering.samples import floats, leaf, transposed
from tests.lowering.tracing import Lowered, assert_all_match_eager, assert_matches_eager

aten = torch.ops.aten


def test_the_two_kinds_of_nearest():
    def resized(x):
        return [interpolate(x, 3, mode=mode).flatten() for mode in ("nearest", "nearest-exact")]

    nearest, exact = Lowered(resized)(torch.arange(5.0).view(1, 1, 5))
    assert (nearest.tolist(), exact.tolist()) == ([0, 1, 3], [0, 2, 4])


def test_a_given_scale_and_its_gradient():
    def resized(line, plane, volume):
        return (
            interpolate(plane, scale_factor=1.7),
            aten.upsample_linear1d(line, [8], False, 1.7),
            aten.upsample_linear1d(line, [1], True),
            aten.upsample_trilinear3d(volume, [3, 3, 2], True),
        )

    line = transposed(2, 3, 5).requires_grad_()
    assert_matches_eager(resized, line, leaf(1, 2, 3, 4), leaf(1, 2, 1, 3, 4))


def test_backward_ops():
    def gradients(grad):
        shapes = [5, 8], [1, 2, 3, 4]
        return (
            aten.upsample_nearest2d_backward(grad, *shapes, 1.7, 2.0),
            aten._upsample_nearest_exact2d_backward(grad, *shapes),
            aten.upsample_bilinear2d_backward(grad, *shapes, False),
            aten.upsample_bicubic2d_backward(grad, *shapes, False),
        )

    assert_matches_eager(gradients, floats(1, 2, 5, 8))


def test_dynamic_sizes():
    def resized(x):
        return aten.upsample_linear1d(x, [2 * x.shape[-1] + 1], False)

    calls = [(floats(2, 3, 5),), (floats(4, 2, 12),)]
    assert assert_all_match_eager(resized, calls, dynamic=True).graphs == 1
