import pytest
import torch
import torch.nn.functional as F

from tests import support
from tests.lowering.elements import assert_each_matches_eager, floats
from tests.lowering.tracing import assert_matches_eager

ACTIVATIONS = [
    *(F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.hardsigmoid, F.hardswish),
    *(F.softshrink, F.elu, F.selu, F.softplus, F.logsigmoid, F.mish),
    *(F.silu, torch.sigmoid, torch.tanh, torch.logit),
    lambda x: F.threshold(x, 1, 7),
    lambda x: F.celu(x, 0.5),
    lambda x: F.softplus(x, 2, 5),
    lambda x: torch.logit(x, 0.2),
    lambda x: F.gelu(x, approximate="tanh"),
    # In place, their gradients are taken from their results.
    lambda x: F.elu_(x * 1, 2.0),
    lambda x: F.leaky_relu_(x * 1, 0.2),
]


def test_values_and_gradients_at_kinks_infinities_and_nan():
    assert_each_matches_eager(ACTIVATIONS, floats().requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_float_rounds_the_numbers_that_eager_rounds(dtype):
    def functions(x):
        logits = [x.logit(eps) for eps in (1e-6, 1e-3, 0.3)]
        return *logits, torch.xlogy(x, 1.001)

    x = torch.tensor([0, 1e-3, 0.3, 0.5, 0.7, 0.999, 1, 2] * 8, dtype=dtype)
    assert_matches_eager(functions, x)
    assert_matches_eager(lambda x: x.logit(1e-3), x.requires_grad_())


def test_hardshrink():
    """torch rewrites it while tracing, in a way that changes the gradient at NaN."""
    assert_each_matches_eager([F.hardshrink], floats(special=False).requires_grad_())


def test_gates_and_learned_slopes():
    def gates(x, slope):
        return F.glu(x, 1), F.glu(x.t(), -1), F.prelu(x, slope), F.gelu(x)

    x, slope = torch.randn(4, 6, requires_grad=True), torch.randn(6, requires_grad=True)
    assert_matches_eager(gates, x, slope, dynamic=True)


def test_a_negative_slope_in_place_has_no_gradient():
    f = support.compiled(lambda x: F.leaky_relu_(x * 1, -0.5))
    with pytest.raises(RuntimeError, match="negative slope"):
        f(torch.randn(3, requires_grad=True)).sum().backward()
