import dataclasses

import pytest
import torch
import torch.nn.functional as F

from firesteel.runtime.watching import KernelMismatch
from firesteel.targets import llvm
from tests.reporting.models import Layer, Stack, line_of
from tests.support import assert_matches_eager, assert_raises_like_eager, compiled


@pytest.fixture
def miscompile(monkeypatch):
    """Has the CPU target write one op for another."""
    right = llvm.compile_kernels

    def miscompile(op, wrong):
        def swapped(kernel):
            body = [i._replace(op=wrong) if i.op == op else i for i in kernel.body]
            return dataclasses.replace(kernel, body=tuple(body))

        def compile_kernels(requests, options):
            return right([r._replace(kernel=swapped(r.kernel)) for r in requests], options)

        monkeypatch.setattr(llvm, "compile_kernels", compile_kernels)

    return miscompile


def test_the_first_wrong_launch_is_named_with_its_layer_and_line(miscompile):
    miscompile("tanh", "sin")
    model, x = Stack(3), torch.randn(4, 8)
    with torch.no_grad():
        model.layers[0].up.weight.zero_()  # At zero, the wrong function is right.
        assert not torch.allclose(compiled(model)(x), model(x), atol=1e-3)
        with pytest.raises(KernelMismatch) as raised:
            compiled(model, check_kernels=True)(x)
    message = str(raised.value)
    assert "kernel fused_tanh_0 disagrees" in message
    assert f"models.py:{line_of(Layer.forward, 'self.act')}, in forward: hidden = " in message
    assert "aten.tanh.default" in message
    assert "(module layers.1.act)" in message


def test_a_wrong_backward_kernel_names_its_forward_line(miscompile):
    def f(x):
        return x.sin()

    miscompile("cos", "sin")
    # Small values must not hide below an absolute tolerance.
    loss = compiled(f, check_kernels=True)(torch.randn(9, requires_grad=True)).sum() * 1e-9
    with pytest.raises(KernelMismatch, match=r"(?s)backward graph.*aten.cos.*return x.sin\(\)"):
        loss.backward()


def test_a_wrong_integer_written_in_place_is_caught(miscompile):
    miscompile("add", "sub")
    with pytest.raises(KernelMismatch, match=r"5 of 5 elements.* is -3 and should be 3"):
        compiled(lambda x: x.add_(3), check_kernels=True)(torch.arange(5))


def test_right_kernels_pass_though_their_sums_cancel():
    def f(x, half, counts, indices):
        centred = (x - x.mean(-1, keepdim=True)).sum(-1)
        counts[1:].index_add_(0, indices, x[0, :3].abs())
        return centred, F.gelu(half).softmax(-1), x.argmax(-1), torch.cat([x.log(), x[:1]]) > 0

    torch.manual_seed(0)
    args = 100 * torch.randn(8, 300), torch.randn(3, 7).bfloat16(), torch.zeros(4)
    options = {"check_kernels": True}
    assert_matches_eager(f, *args, torch.tensor([0, 2, 0]), options=options, atol=2e-2, rtol=1e-2)


def test_a_bad_index_raises_what_eager_raises():
    x = torch.ones(3)
    good, bad = (x, torch.tensor([1])), (x, torch.tensor([5]))
    assert_raises_like_eager(lambda x, at: x[at], good, bad, check_kernels=True)
