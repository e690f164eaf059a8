"""Which nodes are certain to become calls, rather than loops."""

import torch
from torch.fx import Graph, Node

from .._compat.ops.operators import is_operator
from ..ir.target import Packing, Targets
from . import user
from .channels_last import choose_layouts
from .dot_products import is_matrix_by_vector
from .ops.attention import cpu_attention
from .ops.convolution import convolution, convolution_backward, packing_of
from .ops.library import library_call, matmul, matmul_of_bytes
from .ops.packed_weights import int4_matmul, int8_matmul
from .ops.written_attention import attention, attention_backward
from .table import find_lowering, tensors_of

aten = torch.ops.aten


def is_called(node: Node) -> bool:
    """Whether it is a library call or a fallback, whose operands and results are in memory."""
    if not is_operator(node.target) or not tensors_of(node) or user.registered_for(node.target):
        return False
    if (lowering := find_lowering(node)) is matmul:
        return not is_matrix_by_vector(node)
    libraries = (library_call, matmul_of_bytes, cpu_attention, convolution, convolution_backward)
    return lowering in (None, *libraries, attention, attention_backward, int4_matmul, int8_matmul)


def packable_weights(graph: Graph, targets: Targets) -> dict[Node, Packing]:
    """Finds the convolutions and matmuls whose kernels pack their weights, and says how."""
    nodes = graph.find_nodes(op="call_function", target=aten.convolution.default)
    layouts = choose_layouts(graph)
    found = {node: packing_of(node, layouts, targets) for node in nodes}
    for target in (aten.mm.default, aten.addmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            result = node.meta["val"]
            is_plain = result.dtype is torch.float32 and not node.kwargs and is_called(node)
            if is_plain and isinstance(columns := result.size(1), int) and result.stride(1) == 1:
                found[node] = targets(result.device).matmul_panel_width(columns)
    return {node: packing for node, packing in found.items() if packing}
