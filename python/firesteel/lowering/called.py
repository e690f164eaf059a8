"""Which nodes are certain to become calls, rather than loops."""

from torch.fx import Node

from .._compat.operators import is_operator
from . import user
from .ops.convolution import convolution, convolution_backward
from .ops.library import library_call, matmul
from .table import find_lowering, tensors_of


def is_called(node: Node) -> bool:
    """Whether it is a library call or a fallback, whose operands and results are in memory."""
    if not is_operator(node.target) or not tensors_of(node) or user.registered_for(node.target):
        return False
    return find_lowering(node) in (None, matmul, library_call, convolution, convolution_backward)
