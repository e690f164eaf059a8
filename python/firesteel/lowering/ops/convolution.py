"""Convolution and its gradients.

On the CPU, a float32 convolution in two dims takes the quickest of four forms: a matmul, a loop,
the target's own kernel, or ATen's in the layout that was chosen for the images around it. On a GPU
it is always the last of these.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._compat.global_state import cpu_float32_is_exact
from ..._compat.ops import onednn
from ..._compat.tensors.examples import example_size
from ...ir.kernel import Index
from ...ir.plan import Argument, Ref, Sliding, View, leaves
from ...ir.target import Packing, Targets
from ...runtime.program import CompiledKernel
from .. import depthwise, patches
from ..contractions import contract
from ..draft import Layouts
from ..image_memory import fresh, laid
from ..images import (
    CHANNELS_LAST,
    CONTIGUOUS,
    Order,
    is_for_cudnn,
    is_image,
    lies_in,
    order_of,
    strides_in,
)
from ..op import Family, Op
from ..patches import Geometry
from ..shapes import require_sizes
from ..weight_gradient import weight_gradient
from ..windows import per_axis

aten = torch.ops.aten
lowers = Family()

CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)

# A patch with fewer elements gains too little from a matmul to pay for being copied.
_SMALLEST_PATCH = 256
# With fewer multiplications, what a matmul gains is not worth compiling kernels around it.
_LEAST_WORK = 1 << 26
# The most windows along one dim that may cover a pixel, if their gradients are added up.
_MOST_COVERING = 3
# oneDNN has a quick weight gradient for narrower depthwise windows. Wider ones outgrow registers.
_DEPTHWISE_WIDTHS = range(4, 14)
# The channels and filters for which Winograd's squares are ahead of oneDNN, and those for which
# they also make up for transposing the images.
_SQUARES_CHANNELS, _SQUARES_CONTIGUOUS = range(48, 1025), range(128, 1025)


class _Traced(NamedTuple):
    """A convolution as tracing saw it, from its own node or from that of its gradients."""

    x: torch.Tensor
    weight: torch.Tensor
    result: torch.Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    @classmethod
    def of(cls, node: Node) -> "_Traced":
        args: Any = [arg.meta.get("val") if isinstance(arg, Node) else arg for arg in node.args]
        if node.target is aten.convolution.default:
            return cls(args[0], args[1], node.meta["val"], *args[3:9])
        return cls(args[1], args[2], args[0], *args[4:10])

    @property
    def geometry(self) -> Geometry | None:
        """The one window of fixed size that each pixel of the result looks at; otherwise None."""
        size = tuple(self.weight.shape[2:])
        if self.transposed or not all(isinstance(length, int) for length in size):
            return None
        return Geometry(size, *zip(*per_axis(2, self.stride, self.padding, self.dilation)))

    @property
    def is_heavy(self) -> bool:
        sizes = (*self.result.shape, *self.weight.shape[1:])
        return math.prod(map(example_size, sizes)) >= _LEAST_WORK

    @property
    def is_matmul(self) -> bool:
        geometry = self.geometry
        if (
            geometry is None
            or self.groups != 1
            or is_for_cudnn(self.x)
            or not cpu_float32_is_exact()
        ):
            return False
        batch, channels, *plane = map(example_size, self.result.shape)
        patch = math.prod(map(example_size, self.weight.shape[1:]))
        # oneDNN copies the weight at every call, so patches that take less room than it are cheap.
        is_cheap = not geometry.overlaps or batch * math.prod(plane) <= channels
        return geometry.is_pointwise or (is_cheap and patch >= _SMALLEST_PATCH and self.is_heavy)


def takes_any_layout(node: Node) -> bool:
    traced = _Traced.of(node)
    types = [torch.float32]
    if is_for_cudnn(traced.x):
        # cuDNN is quicker channels-last where it uses the tensor cores.
        types = [torch.bfloat16, torch.float16, *(types if traced.groups == 1 else ())]
    return all(isinstance(setting, int) for setting in leaves(traced[3:])) and all(
        x.dim() == 4 and x.dtype in types and 0 not in map(example_size, x.shape)
        for x in (traced.x, traced.weight, traced.result)
    )


def is_any_layout_quick(node: Node) -> bool:
    traced = _Traced.of(node)
    pixels = math.prod(map(example_size, traced.result.shape[2:]))
    return traced.is_matmul and pixels >= patches.LARGE_PLANE


def packing_of(node: Node, layouts: Layouts, targets: Targets) -> Packing | None:
    """Says how the kernel of a channels-last convolution packs a plain weight, at every call."""
    traced = _Traced.of(node)
    if not _runs_channels_last(node, traced, layouts) or not cpu_float32_is_exact():
        return None
    target, weight = targets(traced.x.device), traced.weight.shape
    if width := target.panel_width(weight, traced.groups):
        return width
    is_own = traced.is_matmul or target.convolves(weight, traced.groups)
    return "onednn" if onednn.is_enabled() and not is_own else None


def _runs_channels_last(node: Node, traced: _Traced, layouts: Layouts) -> bool:
    """Whether it takes and gives channels-last images on the CPU, with a weight of fixed sizes."""
    if node not in layouts.flexible or is_for_cudnn(traced.x) or traced.transposed:
        return False
    is_turned = node in layouts.channels_last or order_of(traced.result) == CHANNELS_LAST
    is_fixed = all(isinstance(size, int) for size in traced.weight.shape)
    return is_turned and is_fixed and is_image(traced.x) and is_image(traced.result)


@lowers("convolution.default")
def convolution(op: Op, x: View, weight: View, bias: View | None, *settings: Argument) -> Argument:
    if any(onednn.PACKED in source.meta for source in op.node.all_input_nodes):
        return _call_packed(op, x, weight, bias)
    if op.node not in op.draft.layouts.flexible:
        return _convolve(op, x, weight, bias, *settings)
    traced = _Traced.of(op.node)
    geometry, result = traced.geometry, op.output()
    if geometry and _goes_by_squares(op, traced) and (bias is None or bias.dtype is x.dtype):
        _require_fit(op, x, weight, result, geometry, 1)
        return _by_squares(op, x, weight, bias, geometry.padding, result.sizes)
    is_matmul = traced.is_matmul and (bias is None or bias.dtype is x.dtype)
    if is_matmul and geometry and not geometry.is_pointwise:
        # The target's own convolution needs no copy of the patches.
        is_turned = _runs_channels_last(op.node, traced, op.draft.layouts)
        is_matmul = not (is_turned and op.runs_on.convolves(traced.weight.shape, traced.groups))
    if geometry is None or not is_matmul or not _pays(op, geometry, result):
        return _call(op, op.example, [x], weight, bias, *settings)
    _require_fit(op, x, weight, result, geometry, 1)
    if bias is not None:
        require_sizes(op, bias.sizes, weight.sizes[:1])
    return patches.convolved(op, x, weight, bias, geometry, result)


@lowers("convolution_backward.default")
def convolution_backward(op: Op, grad: View, x: View, weight: View, *rest: Any) -> Argument:
    if op.node not in op.draft.layouts.flexible:
        return op.call("library", op.target, grad, x, weight, *rest)
    *settings, wanted = rest
    found = _own_gradients(op, grad, x, weight, wanted)
    left = [want and ours is None for want, ours in zip(wanted, found)]
    if not any(left):
        return tuple(found)
    examples = [example if want else None for example, want in zip(op.example, left)]
    called = _call(op, examples, [grad, x], weight, *settings, left)
    return tuple([ours or theirs for ours, theirs in zip(found, called)])


def _own_gradients(
    op: Op, grad: View, x: View, weight: View, wanted: Sequence[bool]
) -> list[View | None]:
    """Computes those of the three gradients that are quicker without ATen's kernel."""
    traced = _Traced.of(op.node)
    geometry = traced.geometry
    found: list[View | None] = [None] * 3
    if geometry is None or is_for_cudnn(traced.x):
        return found
    is_depthwise = x.sizes[1] == grad.sizes[1] == traced.groups > 1
    if wanted[1] and (kernel := _weight_gradient_kernel(op, traced, geometry)):
        _require_fit(op, x, weight, grad, geometry, 1)
        found[1] = weight_gradient(op, kernel, grad, x, geometry, op.like(op.example[1]))
    if traced.is_matmul:
        _require_fit(op, x, weight, grad, geometry, 1)
        if wanted[0] and not geometry.overlaps and _pays(op, geometry, op.output(0)):
            found[0] = patches.input_gradient(op, grad, weight, geometry, op.output(0))
        if wanted[1] and found[1] is None and (traced.is_heavy or geometry.is_pointwise):
            found[1] = patches.weight_gradient(op, grad, x, geometry, op.output(1))
    elif wanted[1] and is_depthwise and geometry.size[1] in _DEPTHWISE_WIDTHS:
        _require_fit(op, x, weight, grad, geometry, traced.groups)
        found[1] = depthwise.weight_gradient(op, grad, x, geometry, op.output(1))
    if wanted[0] and found[0] is None and _goes_by_squares(op, traced):
        _require_fit(op, x, weight, grad, geometry, 1)
        padding = tuple(2 - margin for margin in geometry.padding)
        found[0] = _by_squares(op, grad, _reversed(op, weight), None, padding, x.sizes)
    if wanted[0] and found[0] is None and _skips_pixels(op, traced, geometry):
        _require_fit(op, x, weight, grad, geometry, 1)
        found[0] = patches.strided_input_gradient(op, grad, weight, geometry, op.output(0))
    if wanted[2] and found[1] is not None:
        loop = op.loop(grad.sizes, inner=[0, 2, 3])
        found[2] = loop.write(loop.sum(loop.read(grad)), 2)
    return found


def _weight_gradient_kernel(op: Op, traced: _Traced, geometry: Geometry) -> CompiledKernel | None:
    """Finds the target's own, for images that lie channels-last or are worth transposing for it."""
    sizes = traced.weight.shape
    if traced.groups != 1 or geometry.is_pointwise or not all(isinstance(n, int) for n in sizes):
        return None
    is_turned = op.node in op.draft.layouts.channels_last or order_of(traced.x) == CHANNELS_LAST
    is_direct = is_turned and is_image(traced.x) and is_image(traced.result)
    if not (is_direct or _goes_by_squares(op, traced)) or min(geometry.padding) < 0:
        return None
    return op.runs_on.weight_gradient_kernel(sizes)


def _skips_pixels(op: Op, traced: _Traced, geometry: Geometry) -> bool:
    """Whether its strides make oneDNN's gradient of a channels-last input slower than a matmul."""
    is_plain = traced.groups == 1 and geometry.dilation == (1, 1) and cpu_float32_is_exact()
    reach = max(-(-size // step) for size, step in zip(geometry.size, geometry.stride))
    is_strided = min(geometry.stride) > 1 and reach <= _MOST_COVERING and traced.is_heavy
    return is_plain and is_strided and lies_in(op.output(0), CHANNELS_LAST)


def _goes_by_squares(op: Op, traced: _Traced) -> bool:
    """Whether the target's own kernel is the quickest, by taking fewer multiplications."""
    geometry, sizes = traced.geometry, traced.weight.shape
    if geometry is None or traced.groups != 1 or not all(isinstance(n, int) for n in sizes):
        return False
    if (geometry.size, geometry.stride, geometry.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    is_turned = op.node in op.draft.layouts.channels_last or order_of(traced.x) == CHANNELS_LAST
    is_wide = all(n in (_SQUARES_CHANNELS if is_turned else _SQUARES_CONTIGUOUS) for n in sizes[:2])
    fits = max(geometry.padding) <= 2 and traced.is_heavy and is_image(traced.result)
    return is_wide and fits and is_image(traced.x) and op.runs_on.convolves(sizes, 1)


def _by_squares(
    op: Op,
    x: View,
    weight: View,
    bias: View | None,
    padding: tuple[int, ...],
    sizes: Sequence[Index],
) -> View:
    x, result = laid(op, x, CHANNELS_LAST), fresh(op, CHANNELS_LAST, sizes)
    return contract(op, result, x, weight, bias, Sliding((1, 1), padding, (1, 1), 1))


def _reversed(op: Op, weight: View) -> View:
    """Makes the weight of the convolution that gives the input's gradient."""
    result = fresh(op, CHANNELS_LAST, weight.sizes)
    loop = op.loop(weight.sizes)
    filter_, channel, row, column = loop.index
    loop.store(result, loop.read(weight), [filter_, channel, 2 - row, 2 - column])
    return result.permuted((1, 0, 2, 3))


def _pays(op: Op, geometry: Geometry, result: View) -> bool:
    """Whether a matmul is the quicker form.

    A copy of the result uses up what a matmul gains, except where oneDNN has to skip pixels.
    """
    skips = geometry.stride != (1, 1) and not geometry.overlaps
    return skips or patches.is_filled_directly(op, result)


def _require_fit(
    op: Op, x: View, weight: View, result: View, geometry: Geometry, groups: int
) -> None:
    plane = [
        (extent + 2 * margin - (size - 1) * spacing - 1) // step + 1
        for extent, size, step, margin, spacing in zip(x.sizes[2:], *geometry)
    ]
    wanted = (x.sizes[0], weight.sizes[0], *plane, weight.sizes[1] * groups)
    require_sizes(op, (*result.sizes, x.sizes[1]), wanted)


def _call_packed(op: Op, x: View, weight: View, bias: View | None) -> View:
    traced = _Traced.of(op.node)
    stride, padding, dilation = zip(*per_axis(2, traced.stride, traced.padding, traced.dilation))
    operands = laid(op, x, CHANNELS_LAST), Ref(weight.buffer), bias
    call = onednn.convolution_call(*operands, stride, padding, dilation, traced.groups)
    return _expect(op, op.call("library", *call), CHANNELS_LAST)


def _convolve(op: Op, x: View, weight: View, bias: View | None, *settings: Any) -> View:
    """Emits a contraction where one can say it. Its result has the traced strides."""
    *steps, transposed, _, groups = settings
    operands = (x, weight) if bias is None else (x, weight, bias)
    is_uniform = all(
        (each.dtype, each.device) == (op.example.dtype, op.device) for each in operands
    )
    is_fixed = all(isinstance(setting, int) for setting in leaves(settings))
    is_ranked = x.rank == weight.rank > 2 and all(len(each) in (1, x.rank - 2) for each in steps)
    if transposed or not (is_uniform and is_fixed and is_ranked):
        return op.call("library", op.target, x, weight, bias, *settings)
    result = op.like(op.example)
    if op.node in op.draft.layouts.channels_last and is_image(op.example):
        result = _expect(op, result, CHANNELS_LAST)
    stride, padding, dilation = zip(*per_axis(x.rank - 2, *steps))
    return contract(op, result, x, weight, bias, Sliding(stride, padding, dilation, groups))


def _expect(op: Op, result: View, order: Order) -> View:
    """Declares that a call's result lies in this order. The launcher checks it."""
    strides = strides_in(order, result.sizes)
    buffer = op.draft.buffers[result.buffer]._replace(strides=strides)
    op.draft.buffers[buffer.name] = buffer
    return buffer.view()


def _call(op: Op, example: Any, images: Sequence[View], weight: View, *rest: Any) -> Any:
    """Calls the kernel in the chosen layout. ATen's is channels-last if its input or weight is."""
    traced = _Traced.of(op.node)
    deciding = [traced.x, traced.weight, *op.example] if op.has_several else [traced.result]
    turned = op.node in op.draft.layouts.channels_last or CHANNELS_LAST in map(order_of, deciding)
    order = CHANNELS_LAST if turned else CONTIGUOUS
    images = [laid(op, x, order) if turned or lies_in(x, CHANNELS_LAST) else x for x in images]
    # On the CPU, ATen copies a weight as quickly as a kernel would, and with nothing to compile.
    would_mislead = not is_image(traced.x) if turned else lies_in(weight, CHANNELS_LAST)
    if would_mislead or (turned and is_for_cudnn(traced.x)):
        weight = laid(op, weight, order)

    def placed(result: View | None, like: object) -> View | None:
        if result is None or result.rank != 4:
            return result
        if is_image(like):
            return _expect(op, result, order) if turned else result
        # One channel lies alike in both orders, but the next convolution goes by its strides.
        if lies_in(result, order):
            _expect(op, result, order)
        return result

    if not op.has_several:
        return placed(_convolve(op, images[0], weight, *rest), example)
    results = op.part(op.target, example).call("library", op.target, *images, weight, *rest)
    return tuple(map(placed, results, example))
