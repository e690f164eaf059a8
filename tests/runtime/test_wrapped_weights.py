"""Weights that wrap tensors, as quantised ones do, are opened without AOTAutograd's wrappers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

import firesteel
from tests.runtime.test_linked import python_calls

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Quantised(torch.Tensor):
    def __new__(cls, levels, scales, shift):
        return cls._make_wrapper_subclass(cls, levels.shape, dtype=scales.dtype)

    def __init__(self, levels, scales, shift):
        self.levels, self.scales, self.shift = levels, scales, shift

    def __tensor_flatten__(self):
        return ["levels", "scales"], {"shift": self.shift}

    @staticmethod
    def __tensor_unflatten__(inner, context, sizes, strides):
        return Quantised(**inner, **context)

    def __repr__(self):
        return "Quantised"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            x, weight, bias = args
            return x @ (weight.levels.float() + weight.shift).T * weight.scales + bias
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op is torch.ops.aten.detach.default
        (x,) = args
        alias = Quantised(x.levels.detach(), x.scales.detach(), x.shift)
        return return_and_correct_aliasing(op, args, kwargs or {}, alias)


def linear():
    layer = nn.Linear(16, 16)
    levels = torch.randint(-8, 8, (16, 16), dtype=torch.int8)
    layer.weight = nn.Parameter(Quantised(levels, torch.rand(16) / 16, 1), requires_grad=False)
    return layer


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.calls = linear(), linear(), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x + self.down(self.up(x).tanh())


def test_each_further_layer_costs_few_python_calls():
    counts, x = [], torch.randn(1, 16)
    for depth in (4, 12):
        model = nn.Sequential(*[Layer() for _ in range(depth)])
        ours = firesteel.compile(model)
        torch.testing.assert_close(ours(x), model(x))
        counts.append(python_calls(ours, x))
    assert counts[1] - counts[0] <= 8 * 12
    assert model[7].calls == 4 and model[7].calls._version == 4


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("freeze", [False, True])
def test_other_tensors_and_settings_inside_a_weight_are_seen(depth, freeze):
    model, x = nn.Sequential(*[Layer() for _ in range(depth)]), torch.randn(3, 16)
    ours = firesteel.compile(model, options={"freeze": freeze})
    torch.testing.assert_close(ours(x), model(x))
    model[-1].down.weight.scales = torch.rand(16)
    torch.testing.assert_close(ours(x), model(x))
    model[-1].up.weight.shift = 2
    torch.testing.assert_close(ours(x), model(x))
