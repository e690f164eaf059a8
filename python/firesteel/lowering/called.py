"""Which nodes are certain to become calls, rather than loops."""

from torch.fx import Node

from .._compat.operators import is_operator
from . import user
from .ops.attention import cpu_attention
from .ops.convolution import convolution, convolution_backward
from .ops.library import library_call, matmul
from .ops.products import is_matrix_by_vector
from .table import find_lowering, tensors_of


def is_called(node: Node) -> bool:
    """Whether it is a library call or a fallback, whose operands and results are in memory."""
    if not is_operator(node.target) or not tensors_of(node) or user.registered_for(node.target):
        return False
    if (lowering := find_lowering(node)) is matmul:
        return not is_matrix_by_vector(node)
    libraries = (library_call, cpu_attention, convolution, convolution_backward)
    return lowering in (None, *libraries)
