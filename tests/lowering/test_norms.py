import operator

import torch
import torch.nn.functional as F

from firesteel import pipeline, runtime
from firesteel.context.job import Job
from tests.lowering.elements import trainable
from tests.lowering.tracing import Lowered, assert_matches_eager

aten = torch.ops.aten


def test_layer_norm_and_rms_norm():
    def norms(x, weight, bias):
        return F.layer_norm(x, (4, 5), weight, bias), F.rms_norm(x, (4, 5), weight)

    assert_matches_eager(norms, *trainable((3, 4, 5), (4, 5), (4, 5)))


def test_the_gradient_of_the_gpus_rms_norm():
    """ATen has no CPU kernel for it, so autograd is the oracle."""

    def backward(grad, x, weight):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
        return aten._fused_rms_norm_backward(grad, x, [5], scale, weight, [True, True])

    x, weight = trainable((3, 5), 5)
    grad = torch.randn(3, 5)
    want = torch.autograd.grad(F.rms_norm(x, [5], weight, 1e-5), (x, weight), grad)
    torch.testing.assert_close(Lowered(backward)(grad, x.detach(), weight.detach()), want)


def test_the_gpus_rms_norm():
    """On the CPU tracing takes it apart, so the graph is written by hand."""
    x, weight = torch.randn(3, 5), torch.randn(5)
    want = aten._fused_rms_norm(x, [5], weight, None)
    graph = torch.fx.Graph()
    inputs = graph.placeholder("x"), graph.placeholder("weight")
    norm = graph.call_function(aten._fused_rms_norm.default, (inputs[0], [5], inputs[1], None))
    parts = [graph.call_function(operator.getitem, (norm, at)) for at in range(2)]
    graph.output(tuple(parts))
    for node, example in zip((*inputs, norm, *parts), (x, weight, want, *want)):
        node.meta["val"] = example
    program = pipeline.compile_graph(torch.fx.GraphModule({}, graph), Job())
    assert not program.fallback_ops
    torch.testing.assert_close(runtime.load(program)([x, weight]), want)
