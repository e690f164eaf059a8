"""Lets torch trace for an H100 that is not there, on fake CUDA tensors."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel.targets.triton.device import H100

aten = torch.ops.aten

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=H100.capability // 10,
    minor=H100.capability % 10,
    multi_processor_count=H100.multiprocessors,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_multiprocessor=228 << 10,
    shared_memory_per_block_optin=227 << 10,
    warp_size=32,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


@contextmanager
def absent_gpu() -> Iterator[None]:
    """Answers what torch would ask the driver. Nothing can run inside."""
    answers = {
        "get_device_properties": PROPERTIES,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "get_device_name": PROPERTIES.name,
        "is_bf16_supported": True,
        "current_device": 0,
    }
    trace_rules.get_torch_obj_rule_map()  # Or it would remember the stand-ins.
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, _giving(answer)))
        stack.enter_context(
            patch("torch.cuda.amp.common.amp_definitely_not_available", _giving(False))
        )
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", _gradients))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
        yield


@contextmanager
def fake_cuda_tensors() -> Iterator[None]:
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"), _AllZeros():
        yield


class _AllZeros(TorchDispatchMode):
    """Answers a model's constructor, which may look at values."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return 0.0 if func is aten._local_scalar_dense.default else func(*args, **kwargs or {})


def _giving(answer: object):
    return lambda *args, **kwargs: answer


def _attention(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, **_):
    """ATen would ask the GPU which kernels it has, and without one takes attention apart."""
    if mask is None and query.element_size() == 2:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout, is_causal, scale=scale)[0]
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        mask = mask.contiguous().expand(*query.shape[:-1], key.size(-2))
    trains = torch.is_grad_enabled() and query.requires_grad
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, trains, dropout, is_causal, scale=scale)[0]


def _gradients(
    outputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor],
    retains: bool,
    creates_graph: bool,
    inputs: Sequence[Tensor],
    *others: object,
    **settings: object,
) -> tuple[Tensor | None, ...]:
    """Runs backward nodes in the order of autograd's engine, which itself needs CUDA's streams."""
    sums: dict[object, list[Tensor | None]] = {}
    waiting: list[tuple[int, int, object]] = []

    def send(node, slot: int, gradient: Tensor) -> None:
        wanted = node._input_metadata[slot]
        if gradient.shape != torch.Size(wanted.shape):
            gradient = gradient.sum_to_size(wanted.shape)
        gradient = gradient.to(wanted.dtype)
        if node not in sums:
            sums[node] = [None] * len(node._input_metadata)
            if node.next_functions:
                heapq.heappush(waiting, (-node._sequence_nr(), len(sums), node))
        earlier = sums[node][slot]
        sums[node][slot] = gradient if earlier is None else earlier + gradient

    ends = [get_gradient_edge(x) for x in inputs]
    with torch.no_grad():
        for output, gradient in zip(outputs, grad_outputs, strict=True):
            send(*get_gradient_edge(output)[:2], gradient)
        while waiting:
            *_, node = heapq.heappop(waiting)
            results = getattr(node, "apply", node)(*sums[node])
            results = results if isinstance(results, tuple) else (results,)
            for (target, slot), gradient in zip(node.next_functions, results):
                if target is not None and gradient is not None:
                    send(target, slot, gradient)
    return tuple(sums[node][slot] if node in sums else None for node, slot, *_ in ends)
