"""Users' own Triton kernels. Each writes to a copy, which the scheduler drops where it can."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from ..._compat.gpu.user_kernels import kernel_and_constants, launch_through_torch
from ..._compat.ops.operators import is_operator
from ...ir.layout import is_dense
from ...ir.plan import Argument, Call, View
from ...runtime.user_kernel import UserKernel
from ..draft import Decline
from ..op import Family, Op

lowers = Family()

_NAME = "higher_order.triton_kernel"


@lowers("higher_order::triton_kernel_wrapper_functional")
def user_kernel(
    op: Op,
    *,
    kwargs: dict[str, Argument],
    tensors_to_clone: list[str],
    tensor_bases: Argument = None,
    **launch: Any,
) -> dict[str, View]:
    """Returns the new value of each argument that it writes."""
    nodes: Any = op.node.kwargs["kwargs"]
    results = {name: _writable(op, kwargs[name], nodes[name]) for name in tensors_to_clone}
    arguments = kwargs | results
    for written, copy in results.items():
        # As in `kernel(x, x)`. Equal nodes other than inputs may be two tensors that were merged.
        if nodes[written].op == "placeholder":
            twins = [name for name in kwargs if nodes[name] is nodes[written]]
            if results.keys() & twins == {written}:
                arguments |= dict.fromkeys(twins, copy)
    buffers = frozenset(copy.buffer for copy in results.values())
    if launch.get("tma_descriptor_metadata"):
        keywords = {**launch, "kwargs": arguments}
        op.emit(Call(launch_through_torch, (), keywords, None, "library", _NAME, buffers, False))
        return results
    kernel, constants = kernel_and_constants(launch["kernel_idx"], launch["constant_args_idx"])
    target = UserKernel(kernel, constants, frozenset(launch.get("launch_kwargs") or ()))
    given = (launch["grid"], arguments)
    op.emit(Call(target, given, {}, None, "library", _NAME, buffers, False, (op.node.name,)))
    return results


def _writable(op: Op, tensor: Argument, node: Node) -> View:
    """Returns the same window on a copy of the whole buffer: a pointer reaches the gaps too."""
    if not isinstance(tensor, View):
        raise Decline
    whole = op.draft.buffers[tensor.buffer].view()
    if not is_dense(whole.sizes, whole.strides):
        whole = whole.restrided([whole.address([size - 1 for size in whole.sizes]) + 1], [1])
    copy = op.draft.temporary(whole.dtype, whole.device, whole.sizes, whole.strides)
    if not _is_uninitialised(node):
        op.copy(copy, whole)
    window = replace(tensor, buffer=copy.buffer)
    op.draft.note_update(window, tensor.buffer)
    return window


def _is_uninitialised(node: Node) -> bool:
    while is_operator(node.target) and node.target.is_view:
        node = node.all_input_nodes[0]
    if not is_operator(node.target) or node.target.namespace != "aten":
        return False
    return node.target.__name__.startswith(("empty", "new_empty"))
