import pytest
import torch
import torch.nn.functional as F

from firesteel._compat.machine import instruction_set
from firesteel.lowering.ops import convolution
from firesteel.targets.llvm import contraction
from tests import support
from tests.lowering.tracing import Lowered, assert_matches_eager

CLOSE = {"rtol": 1e-4, "atol": 2e-4}
LAST = torch.channels_last
BACKWARD = "aten.convolution_backward.default"
CALLS = {"aten.convolution.default", BACKWARD}


@pytest.fixture(autouse=True)
def small_convolutions_count(monkeypatch):
    monkeypatch.setattr(convolution, "_LEAST_WORK", 0)


def tensors(*shapes, last=(), grad=True):
    torch.manual_seed(0)
    made = [torch.randn(shape) for shape in shapes]
    made = [x.to(memory_format=LAST) if at in last else x for at, x in enumerate(made)]
    return [x.requires_grad_(grad) for x in made]


@pytest.mark.parametrize(
    ("image", "last"),
    [
        ((2, 5, 3, 4), (0,)),
        ((2, 5, 11, 12), ()),
        ((2, 5, 11, 12), (0,)),
        ((1, 5, 3, 1), ()),
        ((3, 5, 1, 1), ()),
        ((2, 1, 11, 12), ()),
    ],
)
def test_a_convolution_of_single_pixels_is_a_matmul(image, last):
    operands = tensors(image, (6, image[1], 1, 1), (6,), last=last)
    stats = assert_matches_eager(F.conv2d, *operands, **CLOSE)
    assert CALLS.isdisjoint(stats.library_ops)


@pytest.mark.parametrize(
    ("image", "weight", "settings", "last", "calls"),
    [
        ((2, 43, 4, 9), (4, 43, 2, 3), {"stride": (2, 3)}, (), set()),
        ((2, 64, 9, 11), (4, 64, 2, 2), {"stride": 3, "dilation": 2}, (0, 1), set()),
        ((2, 256, 23, 24), (4, 256, 1, 1), {"stride": 2}, (), set()),
        ((2, 256, 3, 4), (4, 256, 1, 1), {"stride": 2}, (), set()),
        ((2, 5, 3, 4), (6, 5, 1, 1), {}, (), CALLS),
        ((1, 43, 3, 4), (15, 43, 3, 2), {"padding": (2, 1), "dilation": (2, 1)}, (), {BACKWARD}),
        ((2, 29, 4, 3), (15, 29, 3, 3), {"padding": 1, "stride": 2}, (0,), set()),
        ((2, 3, 9, 8), (4, 3, 3, 3), {"padding": 1}, (1,), CALLS),
        ((2, 3, 23, 24), (4, 3, 1, 1), {}, (0,), set()),
        ((2, 4, 9, 8), (6, 2, 1, 1), {"groups": 2}, (), CALLS),
        ((2, 10, 9, 8), (10, 1, 7, 7), {"groups": 10, "padding": 3}, (0,), CALLS),
        ((2, 3, 9, 14), (3, 1, 2, 5), {"groups": 3, "stride": (1, 2), "dilation": 2}, (), CALLS),
        ((2, 3, 9, 8), (6, 1, 5, 5), {"groups": 3, "padding": 2}, (0,), CALLS),
    ],
)
def test_windows(image, weight, settings, last, calls):
    operands = tensors(image, weight, weight[:1], last=last)
    stats = assert_matches_eager(lambda *args: F.conv2d(*args, **settings), *operands, **CLOSE)
    assert CALLS & stats.library_ops.keys() == calls


def test_other_ranks_and_types_are_library_calls():
    def convolutions(line, volume, image, w1, w3, w2):
        return (
            F.conv1d(line, w1),
            F.conv3d(volume, w3),
            F.conv_transpose2d(image, w2),
            F.conv2d(image.double(), w2.double()),
            F.conv2d(image[:0], w2),
        )

    images = (2, 3, 5), (2, 3, 2, 3, 4), (2, 3, 4, 5)
    operands = tensors(*images, (3, 3, 1), (3, 3, 1, 1, 1), (3, 3, 1, 1))
    stats = assert_matches_eager(convolutions, *operands, **CLOSE)
    assert stats.library_ops == dict.fromkeys(CALLS, 5)


def test_a_lower_matmul_precision_does_not_reach_convolutions():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        stats = assert_matches_eager(F.conv2d, *tensors((1, 5, 3, 4), (6, 5, 1, 1), grad=False))
    finally:
        matmul.fp32_precision = before
    assert stats.library_ops == {"aten.convolution.default": 1}


def test_a_gradient_of_the_wrong_size_is_refused():
    def gradient(grad, x, weight):
        settings = [1, 1], [0, 0], [1, 1], False, [0, 0], 3, [False, True, False]
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *settings)[1]

    operands = tensors((2, 3, 9, 9), (2, 3, 8, 8), (3, 1, 5, 5), grad=False)
    for function in (gradient, Lowered(gradient)):
        with pytest.raises(RuntimeError):
            function(*operands)


def test_dynamic_sizes():
    def stack(x, point, patch, depthwise):
        x = F.conv2d(F.conv2d(x, point).relu(), patch, stride=2)
        return F.conv2d(x, depthwise, padding=2, groups=7)

    weights = (64, 5, 1, 1), (7, 64, 2, 2), (7, 1, 5, 5)
    calls = [tensors(image, *weights) for image in ((3, 5, 8, 10), (4, 5, 11, 9), (2, 5, 12, 13))]
    stats = support.assert_all_match_eager(stack, calls, dynamic=None, rtol=1e-3, atol=1e-2)
    assert stats.graphs == 2


@pytest.mark.skipif(instruction_set() not in ("avx2", "avx512"), reason="it has no kernel")
@pytest.mark.parametrize("padding, last", [((1, 1), ()), ((0, 2), (0,)), ((2, 1), (0, 1))])
def test_a_wide_window_of_three_and_its_inputs_gradient_go_by_squares(padding, last, monkeypatch):
    launches = support.recorded_results(monkeypatch, contraction, "own_call")
    operands = tensors((2, 129, 5, 6), (136, 129, 3, 3), (136,), last=last)
    assert_matches_eager(lambda *args: F.conv2d(*args, padding=padding), *operands, **CLOSE)
    assert [call.op for call in launches].count("aten.convolution.default") == 2


@pytest.mark.skipif(instruction_set() not in ("avx2", "avx512"), reason="no own kernel")
@pytest.mark.parametrize(
    ("window", "settings"),
    [
        ((3, 3), {"padding": 1, "stride": 2}),
        ((5, 4), {"padding": (2, 0), "stride": (2, 3)}),
        ((2, 7), {"padding": 4, "stride": 3}),
    ],
)
def test_both_gradients_of_a_strided_window_are_own_kernels(window, settings):
    def convolved(x, weight, bias):
        return F.conv2d(x[1:], weight, bias, **settings)

    weight = (20, 17, *window)
    calls = [tensors((3, 17, *plane), weight, (20,), last=(0,)) for plane in [(11, 14), (12, 9)]]
    ours = support.compiled(convolved, dynamic=None)
    for operands in calls:
        ours(*operands).sum().backward()
    with torch.profiler.profile() as profile:
        ours(*calls[1]).sum().backward()
    assert "aten::convolution_backward" not in {event.name for event in profile.events()}
    support.assert_all_match_eager(convolved, calls, None, **CLOSE)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_weights_gradient_has_eagers_infinities(dilation):
    x, weight = tensors((2, 48, 12, 12), (48, 48, 3, 3), last=(0,))
    x.data[1, 5, 6, 6] = torch.inf

    def gradient(convolve):
        result = convolve(x, weight, padding=1, dilation=dilation)
        return torch.autograd.grad(result, weight, torch.ones_like(result))[0]

    want = gradient(F.conv2d)
    torch.testing.assert_close(gradient(support.compiled(F.conv2d)), want, **CLOSE)
    assert want.isinf().sum() == 48 * 9
