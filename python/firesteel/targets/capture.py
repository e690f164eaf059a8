"""Whether a plan can run as a CUDA graph, and which of its inputs must then stay where they are."""

from typing import Any

import torch
from torch.fx import GraphModule

from .._compat.gpu import cuda_graphs
from .._compat.ops.operators import is_operator, operator_name, schema_of
from .._compat.tensors.examples import storage_of
from ..ir.plan import Call, Plan, leaves, writes
from ..runtime import Program, control
from ..runtime.program import CompiledKernel
from ..runtime.replay import Capture

# Fallbacks whose CUDA kernels never wait for the GPU. Any other might, which ruins a capture.
_ASYNCHRONOUS = frozenset(
    {
        *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "uniform"),
        *("native_dropout", "native_dropout_backward", "exponential", "sort", "topk"),
        *("cumsum", "cat", "cudnn_batch_norm", "cudnn_batch_norm_backward"),
        *("_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "embedding_dense_backward"),
        *("index_put", "_unsafe_index_put", "unfold_backward", "max_pool2d_with_indices_backward"),
        *("upsample_nearest1d_backward", "upsample_nearest2d_backward"),
    }
)
_MASKS = (torch.bool, torch.uint8)
_STRAIGHT_LINE = (control.invoke, control.invoke_after)


def study_capture(plan: Plan, gm: GraphModule, donated: frozenset[int]) -> Capture | None:
    """Finds out how a plan can be captured. None if it does nothing on a GPU."""
    # Attention's seeds are traced on `meta`.
    devices = {buffer.device for buffer in plan.buffers.values() if buffer.device.type != "meta"}
    if not any(device.type == cuda_graphs.DEVICE_TYPE for device in devices):
        return None
    if len(devices) > 1:
        return Capture(f"it has tensors on {' and '.join(sorted(map(str, devices)))}")
    if any(buffer.dtype.is_complex for buffer in plan.buffers.values()):
        return Capture("it has complex tensors")
    calls = [step for step in plan.steps if isinstance(step, Call)]
    if obstacle := next(filter(None, map(_obstacle, calls)), None):
        return Capture(obstacle)

    written = written_inputs(plan) - donated
    return Capture(None, devices.pop(), written, _addressed_inputs(gm), donated)


def written_inputs(plan: Plan) -> frozenset[int]:
    changed = {
        plan.storage(name)
        for step in plan.steps
        for name in (step.writes if isinstance(step, Call) else writes(step))
    }
    return frozenset(at for at, name in enumerate(plan.inputs) if plan.storage(name) in changed)


def _obstacle(call: Call) -> str | None:
    target = call.target
    if call.kind in ("collective", "wait"):
        return f"{call.op} involves other ranks"
    if target in _STRAIGHT_LINE:
        (body,) = [x.capture for x in leaves(call.args) if isinstance(x, Program)]
        if body is not None and (body.written or body.addressed):
            return f"the body of {call.op} depends on where its inputs lie"
        return None if body is None else body.obstacle
    if getattr(target, "__module__", None) == control.__name__:
        return f"{call.op} decides on the CPU what to run"
    if "rng_state" in call.op:
        return f"{call.op} draws again from a generator's earlier state"
    if not is_operator(target):
        is_safe = isinstance(target, CompiledKernel) or (call.kind == "glue" and _is_plain(target))
        return None if is_safe else f"{call.op} runs Python code"
    name = target.__name__.partition(".")[0]
    if name == "_local_scalar_dense" or torch.Tag.data_dependent_output in target.tags:
        return f"{call.op} reads a tensor's value on the CPU"
    if torch.Tag.dynamic_output_shape in target.tags and call.kind != "glue":
        return f"the size of what {call.op} returns may depend on data"
    if "efficient_attention" in name and _argument(call, "dropout_p"):
        # Its seed is on the GPU while capturing and otherwise on the CPU, and backward must agree.
        return f"{call.op} has dropout"
    if "index_put" in name and any(x.dtype in _MASKS for x in leaves(call.args[1]) if x):
        return f"{call.op} counts the elements of a mask on the CPU"
    if call.kind == "fallback" or "grouped_mm" in name:
        is_known = name in _ASYNCHRONOUS or target.is_view or torch.Tag.pointwise in target.tags
        if target.namespace != "aten" or not is_known:
            return f"{call.op} may wait for the GPU or do work on the CPU"
    return None


def _is_plain(function: object) -> bool:
    """Says whether it is arithmetic on sizes, or a check of them."""
    home = getattr(function, "__module__", None) or ""
    return home.partition(".")[0] in ("_operator", "builtins", "math", "torch", "firesteel")


def _argument(call: Call, name: str) -> Any:
    names = [parameter.name for parameter in schema_of(call.target).arguments]
    return {**dict(zip(names, call.args)), **call.kwargs}.get(name)


def _addressed_inputs(gm: GraphModule) -> frozenset[int]:
    """Finds the inputs whose storage an op may reach into, beyond the elements that they span."""
    reached = {
        storage_of(source.meta.get("val"))
        for node in gm.graph.nodes
        if node.op == "call_function"
        and any(part in operator_name(node.target) for part in ("as_strided", "resize", "set_"))
        for source in node.all_input_nodes
    } - {None}
    inputs = gm.graph.find_nodes(op="placeholder")
    return frozenset(at for at, x in enumerate(inputs) if storage_of(x.meta.get("val")) in reached)
