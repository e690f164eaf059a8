"""Compiles a model's forward and backward for a GPU that is not there.

Autograd cannot run on fake CUDA tensors, so the model is traced on `meta`, and its graphs moved.
"""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from firesteel import pipeline
from firesteel.aot.derivatives.noting import Notes
from firesteel.aot.partition import partition
from firesteel.context.job import Job
from firesteel.context.options import Options
from firesteel.ir.interpret import run_kernel
from firesteel.ir.kernel import signature
from firesteel.lowering.driver import lower
from firesteel.runtime.gpu import CudaKernel
from firesteel.targets.triton import device

CUDA = torch.device("cuda:0")
ON_TRITON = pipeline.targets_for(Options(target="triton"))


def flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """What CUDA would choose. On `meta`, attention is taken apart into matmuls."""
    assert attn_mask is None
    op = torch.ops.aten._scaled_dot_product_flash_attention
    return op(query, key, value, dropout_p, is_causal, scale=scale)[0]


def cross_entropy(logits, labels, ignore_index=-100, reduction="mean"):
    """On `meta`, `nll_loss` has no derivative."""
    assert reduction == "mean"
    return torch.ops.aten.nll_loss_forward(logits.log_softmax(1), labels, None, 1, ignore_index)[0]


def programs_for(gpu, function, *args, options=None):
    """The Programs of a function of `meta` tensors: forward, then backward if it has one."""
    graphs = graphs_for(function, *args)
    with patch.object(device, "describe", lambda where: gpu), torch.no_grad():
        return [pipeline.compile_graph(graph, Job(options or Options())) for graph in graphs]


def plans_for(function, *args):
    """As they are lowered, with a kernel for each op."""
    return [
        lower(graph, Options(), ON_TRITON, pipeline.compile_graph)
        for graph in graphs_for(function, *args)
    ]


def interpreted_as_on_cuda(function, *args):
    """Runs the kernels of a function's plan for CUDA on these CPU tensors."""
    (plan,) = plans_for(function, *[x.to("meta") for x in args])
    memory = {
        name: torch.empty_strided(buffer.sizes, buffer.strides, dtype=buffer.dtype)
        for name, buffer in plan.buffers.items()
    } | dict(zip(plan.inputs, args))
    for kernel in plan.steps:
        run_kernel(
            replace(kernel, device=args[0].device), *map(memory.get, signature(kernel).buffers)
        )
    return [memory[view.buffer] for view in plan.outputs]


def graphs_for(function, *args):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=keep,
        bw_compiler=keep,
        partition_fn=partial(
            partition, targets=ON_TRITON, notes=Notes(torch.nn.Module(), [], Options())
        ),
        decompositions=pipeline.decompositions(),
        keep_inference_input_mutations=True,
    )
    with (
        patch.multiple(
            F, scaled_dot_product_attention=flash_attention, cross_entropy=cross_entropy
        ),
        torch._functorch.config.patch(cse=False),
    ):
        result = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
        if getattr(result, "requires_grad", False):
            result.backward(torch.empty_like(result))
    with torch.no_grad():
        return [_on_cuda(graph) for graph in graphs]


def kernels_of(program):
    return {name: k for name, k in program.constants.items() if isinstance(k, CudaKernel)}


def _on_cuda(graph):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    inputs = []
    for node in graph.graph.nodes:
        if node.kwargs.get("device") == torch.device("meta"):
            node.update_kwarg("device", CUDA)
        if node.op == "placeholder":
            like = node.meta["val"]
            where = CUDA if like.is_meta else like.device
            with mode:
                inputs.append(
                    torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=where)
                )
        node.meta.pop("val", None)
    FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*inputs)
    return graph
