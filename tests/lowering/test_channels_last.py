import pytest
import torch
import torch.nn.functional as F

from firesteel.lowering import driver
from tests.support import assert_all_match_eager, assert_matches_eager, compiled, recorded_results

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WHOLE = {"reuse_blocks": False}


@pytest.fixture
def turned(monkeypatch):
    """Gives the names of the ops whose images have been laid channels-last."""
    chosen = recorded_results(monkeypatch, driver, "choose_layouts")
    return lambda: {node.name for layouts in chosen for node in layouts.channels_last}


def operands(image=(2, 4, 9, 10)):
    torch.manual_seed(0)
    weights = [torch.randn(4, 4, 3, 3) / 6 for _ in range(3)]
    return torch.randn(image), *weights


def conv(x, weight, **settings):
    return F.conv2d(x, weight, padding=1, **settings)


def residual_stack(x, a, b, c):
    statistics = a[:, 0, 0, 0], b[:, 0, 0, 0].exp()
    x = F.max_pool2d(F.batch_norm(conv(x, a), *statistics).relu(), 3, 2, 1)
    return conv(conv(x, b).relu(), c) + x


def test_a_stack_turns_and_its_result_has_eagers_strides(turned):
    assert_matches_eager(residual_stack, *operands(), **CLOSE)
    assert {"convolution", "convolution_2", "relu", "max_pool2d_with_indices"} <= turned()


def test_a_lone_convolution_is_left_as_it_is(turned):
    stats = assert_matches_eager(conv, *operands()[:2])
    assert (turned(), stats.kernels) == (set(), 0)


def test_dynamic_sizes(turned):
    calls = [operands(image) for image in ((2, 4, 19, 20), (3, 4, 23, 17), (5, 4, 22, 25))]
    assert_all_match_eager(residual_stack, calls, dynamic=None, **CLOSE)
    assert "convolution_1" in turned()


@torch.library.custom_op("channels_last_test::strides", mutates_args=())
def strides(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride())


strides.register_fake(lambda x: torch.empty(4, dtype=torch.int64))


def test_whatever_looks_at_memory_sees_eagers_layout(turned):
    def looking(x, a, b, c):
        y = conv(conv(conv(conv(x, a).tanh(), b), c), a)
        seen = y.view(2, -1), y.as_strided((3, 5), (7, 2), 4), y[:, 1:, ::2], strides(y)
        y[:, 0] += 1
        z = conv(conv(conv(y, b), c), a)
        x.mul_(z)
        return *seen, y

    fallbacks = ["channels_last_test.strides.default"]
    assert_matches_eager(looking, *operands(), fallbacks=fallbacks, options=WHOLE, **CLOSE)
    assert {"convolution_3", "convolution_6"} <= turned()


def test_ops_between_convolutions(turned):
    def between(x, a, b, c):
        y = conv(conv(x, a), b)
        y = F.avg_pool2d(F.pad(y * y.mean((2, 3), keepdim=True), (1, 0, 2, 1)), 2)
        y = torch.cat([conv(y, c[:1]), F.conv_transpose2d(y, c[:, :3], padding=1)], 1)
        return F.adaptive_avg_pool2d(conv(conv(y, a), c[:, :2], groups=2), 2)

    assert_matches_eager(between, *operands(), **CLOSE)
    assert {"avg_pool2d", "cat", "constant_pad_nd"} <= turned()


@pytest.mark.parametrize("options", [WHOLE, {}], ids=["whole", "blocks"])
def test_a_residual_network_trains_channels_last(turned, options):
    def layers(x, *weights):
        for a, b in weights:
            y = F.batch_norm(conv(x, a), None, None, training=True).relu()
            x = (F.batch_norm(conv(y, b), None, None, training=True) + x).relu()
        return x

    torch.manual_seed(0)
    x = torch.randn(2, 16, 9, 10, requires_grad=True)
    weights = [[torch.randn(16, 16, 3, 3, requires_grad=True) for _ in range(2)] for _ in range(4)]
    assert_matches_eager(layers, x, *weights, options=options, rtol=1e-3, atol=1e-3)
    assert {"relu", "native_batch_norm_backward", "convolution_backward"} <= turned()


def test_a_copy_that_the_user_made_is_saved_in_place_of_the_original():
    def convolved(x, a, b):
        return conv(conv(x.contiguous(), a).relu(), b).sum()

    x, a, b, _ = operands()
    x, gradients = x.contiguous(memory_format=torch.channels_last), []
    for function in (convolved, compiled(convolved)):
        loss = function(given := x.clone(), a.requires_grad_(), b)
        given.zero_()
        gradients.append(torch.autograd.grad(loss, a))
    torch.testing.assert_close(*gradients, **CLOSE)


def test_reused_blocks_are_trained(turned):
    def layers(x, *weights):
        for a, b, c, d in weights:
            x = conv(conv(conv(conv(x, a).tanh(), b), c), d) + x
        return x

    x = operands()[0].requires_grad_()
    weights = [[(torch.randn(4, 4, 3, 3) / 8).requires_grad_() for _ in range(4)] for _ in range(6)]
    stats = assert_matches_eager(layers, x, *weights, rtol=1e-4, atol=1e-3)
    assert (stats.blocks, stats.unique_blocks) == (6, 3)  # The first and the last transpose.
    assert {"convolution", "convolution_backward"} <= turned()


def test_one_channel_keeps_the_strides_that_the_next_convolution_goes_by():
    def head(x, first, last):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), last, padding=1)

    for layout in (torch.contiguous_format, torch.channels_last):
        args = [torch.randn(n, 8, *size) for n, size in ((2, (9, 9)), (8, (3, 3)), (1, (3, 3)))]
        args = [x.contiguous(memory_format=layout) for x in args]
        assert compiled(head)(*args).stride() == head(*args).stride()
