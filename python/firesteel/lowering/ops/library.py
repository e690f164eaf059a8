"""Matmul, attention and bags of embeddings, which call tuned kernels."""

import torch

from ..._compat.ops.operators import operator_name
from ...ir.plan import Argument, Call, View
from ..contractions import multiply, multiply_bytes
from ..dot_products import is_matrix_by_vector, matrix_by_vector
from ..op import Family, Op
from ..shapes import typical

lowers = Family()
lowers_any = Family()


@lowers("mm.default", "addmm.default", "bmm.default", "baddbmm.default")
def matmul(op: Op, *operands: View, **factors: Argument) -> View:
    if is_matrix_by_vector(op.node):
        return matrix_by_vector(op, op.output(), *operands)
    result = op.output()
    if factors or any(x.dtype is not result.dtype or x.device != result.device for x in operands):
        written, name = frozenset({result.buffer}), operator_name(op.target)
        target, kwargs = op.target.overloadpacket.out, {**factors, "out": result}
        op.emit(
            Call(target, operands, kwargs, None, "library", name, written, True, (op.node.name,))
        )
        return result
    *bias, left, right = operands
    return multiply(op, result, left, right, bias[0] if bias else None)


@lowers("_int_mm.default")
def matmul_of_bytes(op: Op, left: View, right: View) -> View:
    are_bytes = left.dtype in (torch.int8, torch.uint8) and right.dtype is torch.int8
    if are_bytes and left.sizes[0] == 1 and op.device.type == "cpu":
        return matrix_by_vector(op, op.output(), left, right)
    if are_bytes and (kernel := op.runs_on.int8_kernel(typical(op, left.sizes[0]))):
        return multiply_bytes(op, kernel, op.output(), left, right)
    return op.call("library", op.target, left, right)


@lowers_any(
    *("mm.dtype", "addmm.dtype", "bmm.dtype", "baddbmm.dtype", "_addmm_activation"),
    *("addbmm", "mv", "addmv", "dot", "vdot", "_scaled_mm", "_grouped_mm"),
    "_weight_int4pack_mm.default",
    *("_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
    *("_flash_attention_forward", "_flash_attention_backward"),
    *("_efficient_attention_forward", "_efficient_attention_backward"),
    *("_embedding_bag", "_embedding_bag_forward_only"),
    *("_convolution", "_scaled_dot_product_flash_attention_for_cpu_backward"),
    *(
        f"{kernel}{direction}"
        for kernel in (
            "_scaled_dot_product_flash_attention",
            "_scaled_dot_product_efficient_attention",
            "_scaled_dot_product_cudnn_attention",
        )
        for direction in ("", "_backward")
    ),
)
def library_call(op: Op, *args: Argument, **kwargs: Argument) -> Argument:
    return op.call("library", op.node.target, *args, **kwargs)
