"""Graphs that set one of torch's global switches, such as deterministic mode.

Dynamo records the call, and AOTAutograd would make it while tracing and then forget it.
"""

import ast
import functools
import json
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo import convert_frame
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx import GraphModule, Node

_DETERMINISM = ("torch._C:_set_deterministic_algorithms", "torch:set_deterministic_debug_mode")
_KERNEL_CHOICES = (
    *("float32_matmul_precision", "cublas_allow_tf32", "cudnn_allow_tf32", "cudnn_benchmark"),
    *("cudnn_deterministic", "cudnn_enabled", "mkldnn_enabled", "nnpack_enabled"),
    *(f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    "deterministic_fill_uninitialized_memory",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_SETTERS = {
    pkgutil.resolve_name(name): name
    for name in (
        *_DETERMINISM,
        *("torch:set_default_dtype", "torch:set_float32_matmul_precision"),
        *(f"torch._C:_set_{name}" for name in _KERNEL_CHOICES),
        *(f"torch.backends.cuda:enable_{name}_sdp" for name in _ATTENTION_KERNELS),
    )
}
# By their numbers in C++.
_DEFAULT_DTYPES = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}


@contextmanager
def switches_kept(gm: GraphModule) -> Iterator[None]:
    """For compiling `gm`. Each switch gains an op, which keeps its place among ATen's kernels.

    Generated kernels cannot ask for the state, so all of this graph's are deterministic, and its
    matmuls are left to kernels that can or that are exact.
    """
    modules = [module for module in gm.modules() if isinstance(module, GraphModule)]
    switches = [
        node
        for module in modules
        for setter in _SETTERS
        for node in module.graph.find_nodes(op="call_function", target=setter)
        if not node.all_input_nodes
    ]
    if not switches:
        yield
        return
    if any(node.target is torch.set_default_dtype for node in switches):
        _start_from_callers_dtype(gm)
    for node in switches:
        _add_op(node)
    for module in modules:
        module.recompile()
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def is_switch(node: Node) -> bool:
    return node.op == "call_function" and node.target in _SETTERS


def _add_op(switch: Node) -> None:
    name = _SETTERS[switch.target]
    given = [*switch.args, *switch.kwargs.values()]
    dtype = given[0] if switch.target is torch.set_default_dtype else None
    literals = repr(((), {}) if dtype else (tuple(switch.args), dict(switch.kwargs)))
    with switch.graph.inserting_after(switch):
        switch.graph.call_function(_switch_op(), (name, literals, dtype)).meta = dict(switch.meta)
    if name in _DETERMINISM:
        switch.graph.erase_node(switch)


def _start_from_callers_dtype(gm: GraphModule) -> None:
    """Each trace of the graph, Dynamo's too, leaves the next one the dtype that it ended with."""
    if (state := convert_frame.initial_global_state) is not None:
        dtype = _DEFAULT_DTYPES[json.loads(str(state.__getstate__()))["default_dtype"]]
        first = next(node for node in gm.graph.nodes if node.op != "placeholder")
        with gm.graph.inserting_before(first):
            gm.graph.call_function(torch.set_default_dtype, (dtype,))


@functools.cache
def _switch_op() -> torch._ops.OpOverload:
    @torch.library.custom_op("firesteel::set_state", mutates_args=())
    def set_state(setter: str, literals: str, dtype: torch.dtype | None) -> None:
        args, kwargs = ((dtype,), {}) if dtype else ast.literal_eval(literals)
        pkgutil.resolve_name(setter)(*args, **kwargs)

    set_state.register_fake(lambda setter, literals, dtype: None)
    op = torch.ops.firesteel.set_state.default
    _register_effectful_op(op, _EffectType.ORDERED)
    return op
