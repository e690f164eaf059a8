"""The gradient of a convolution's weight by the target's own kernel, from channels-last images."""

from ..ir.plan import View
from ..runtime.program import CompiledKernel
from .image_memory import laid
from .images import CHANNELS_LAST
from .op import Op
from .own_kernels import launch
from .patches import Geometry


def weight_gradient(
    op: Op, kernel: CompiledKernel, grad: View, x: View, geometry: Geometry, result: View
) -> View:
    """Launches it as `rust/src/matmul/gradient.rs` reads it."""
    tensors = result, laid(op, grad, CHANNELS_LAST), (x := laid(op, x, CHANNELS_LAST))
    axes = zip(x.sizes[2:], grad.sizes[2:], *geometry, x.strides[2:], result.strides[2:])
    numbers = (
        *[tensor.offset for tensor in tensors],
        *(x.sizes[0], *result.sizes[:2], *result.strides[:2]),
        *[number for axis in axes for number in axis],
        x.strides[0],
    )
    launch(op, kernel, tensors[:1], tensors[1:], numbers)
    return result
