"""Corrects the fake results that torch gives another shape, type or layout than eager does.

Dynamo builds what it sees of a tensor into the trace, and kernels are compiled for it. So this
holds from the start of a frame's trace until the frame is compiled.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map

from ..patches import Patch, rewrites_restored
from .examples import example_size

aten = torch.ops.aten

# Runs an op on fake tensors, as torch would.
_Run = Callable[..., Any]
_Args = Sequence[Any]
_Kwargs = Mapping[str, object]

_AUTOGRAD = torch.DispatchKey.Autograd
_NO_REDUCTION = 0
_UPSAMPLINGS = (
    *("upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d"),
    *("upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d"),
    "upsample_bicubic2d",
)
# Beside pointwise ops, those whose CPU kernels lay images out by rules of their own.
_IMAGE_OPS = ("batch_norm", "group_norm", "layer_norm", "_pad", "masked_fill", "prelu", "roll")


@contextmanager
def as_in_eager() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_correcting_dispatch())
        # This op's rewrite has a dim too many for one sample and, in 2.11, counts padding.
        _rewrites_of(aten.multilabel_margin_loss_forward.default, stack).pop(_AUTOGRAD, None)
        corrections: dict[OpOverload, _Run] = {aten.dropout.default: _dropped_out}
        corrections |= {getattr(aten, name).vec: _upsampled for name in _UPSAMPLINGS}
        for op, correction in corrections.items():
            rewrites = _rewrites_of(op, stack)
            for key in rewrites.keys() & {_AUTOGRAD, torch.DispatchKey.CompositeImplicitAutograd}:
                rewrites[key] = functools.partial(correction, rewrites[key])
        yield


def _rewrites_of(op: OpOverload, stack: ExitStack) -> dict[Any, _Run]:
    """Get what torch traces for an op, by dispatch key. Changes last until the stack closes."""
    for context in rewrites_restored(op):
        stack.enter_context(context)
    return op.py_kernels


def _dropped_out(rewrite: _Run, x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Return the input if there is nothing to drop, as eager does. torch 2.11 traces a copy."""
    return rewrite(x, p, train) if train and p != 0 else x


def _upsampled(rewrite: _Run, x: torch.Tensor, *args: object) -> torch.Tensor:
    result = rewrite(x, *args)
    if not _is_turned(x) or suggest_memory_format(x) is torch.contiguous_format:
        return result
    return result.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def _correcting_dispatch() -> AbstractContextManager[object]:
    dispatch = FakeTensorMode.dispatch
    # The ops into which torch decomposes another say nothing of its kernel.
    within_an_op: list[FakeTensorMode] = []

    def corrected(
        mode: FakeTensorMode,
        op: OpOverload,
        types: Sequence[type],
        args: _Args = (),
        kwargs: _Kwargs | None = None,
    ) -> object:
        def run(op: OpOverload, *args: object, **kwargs: object) -> object:
            return dispatch(mode, op, types, args, kwargs)

        kwargs = kwargs or {}
        if op in _OWN_RULES and type(args[0]) is FakeTensor:
            return _OWN_RULES[op](run, op, args, kwargs)
        within_an_op.append(mode)
        try:
            result = dispatch(mode, op, types, args, kwargs)
        finally:
            within_an_op.remove(mode)
        if mode not in within_an_op and _follows_its_operands(op) and any(map(_is_turned, args)):
            return _with_eagers_strides(run, op, args, kwargs, result)
        return result

    return Patch.FAKE_DISPATCH.to(corrected)


def _unique(run: _Run, op: OpOverload, args: _Args, kwargs: _Kwargs) -> object:
    """Correct a negative `dim`, the CPU's strides and, in 2.11, the type of the counts."""
    x, at = args[0], 1 if op is aten.unique_dim.default else 3
    dim = args[at] if at < len(args) else None
    if dim is None or not -x.dim() <= dim < x.dim():
        return run(op, *args, **kwargs)
    dim %= x.dim()
    values, *numbers = run(op, *args[:at], dim, *args[at + 1 :], **kwargs)
    if x.device.type == "cpu" and dim > 0:
        order = [dim, *(other for other in range(x.dim()) if other != dim)]
        dense = run(aten.new_empty.default, values, [values.shape[each] for each in order])
        strides = [dense.stride(order.index(each)) for each in range(x.dim())]
        values = run(aten.new_empty_strided.default, values, values.shape, strides)
    return values, *[run(aten.new_empty.default, n, n.shape, dtype=torch.int64) for n in numbers]


def _margin_loss(run: _Run, op: OpOverload, args: _Args, kwargs: _Kwargs) -> object:
    x, target, reduction = args
    shape = x.shape[:-1] if reduction == _NO_REDUCTION else ()
    return run(aten.new_empty.default, x, shape), run(aten.new_empty.default, x, target.shape)


def _margin_gradient(run: _Run, op: OpOverload, args: _Args, kwargs: _Kwargs) -> object:
    return run(aten.new_empty.default, args[1], args[1].shape)


def _lstm_layer(run: _Run, op: OpOverload, args: _Args, kwargs: _Kwargs) -> object:
    """Give the workspace, whose size only oneDNN knows, a type that no kernel looks into."""
    *results, workspace = run(op, *args, **kwargs)
    return *results, run(aten.new_empty.default, workspace, [0], dtype=torch.uint16)


_OWN_RULES = {
    aten.mkldnn_rnn_layer.default: _lstm_layer,
    aten.unique_dim.default: _unique,
    aten.unique_consecutive.default: _unique,
    aten.multilabel_margin_loss_forward.default: _margin_loss,
    aten.multilabel_margin_loss_backward.default: _margin_gradient,
}


@functools.cache
def _follows_its_operands(op: OpOverload) -> bool:
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and (torch.Tag.pointwise in op.tags or any(name in op.__name__ for name in _IMAGE_OPS))
        and all(returned.alias_info is None for returned in op._schema.returns)
        and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _is_turned(x: object) -> bool:
    """Whether it is images of one channel, or of one pixel, with the strides of channels-last.

    Their elements lie as in the contiguous layout. Only the strides of their dims of size 1 tell
    the two apart, and the next convolution lays out its whole result by those.
    """
    if type(x) is not FakeTensor and type(x) is not FunctionalTensor:
        return False
    if not 3 <= x.dim() <= 5 or x.layout is not torch.strided:
        return False
    _, one_channel, *one_wide = [type(size) is int and size == 1 for size in x.shape]
    if one_channel == all(one_wide):
        return False
    return example_size(x.stride(1)) == 1 if one_channel else example_size(x.stride(-1)) > 1


def _with_eagers_strides(
    run: _Run, op: OpOverload, args: _Args, kwargs: _Kwargs, result: object
) -> object:
    """Lay the result out as ATen's CPU kernel does. Pointwise ops do the same on every device."""
    image = result[0] if isinstance(result, tuple) else result
    if type(image) is not FakeTensor or image.dim() < 3:
        return result
    sizes = [*map(example_size, image.shape)]
    if torch.Tag.pointwise in op.tags:
        if sizes[1] > 1 and math.prod(sizes[2:]) > 1:
            return result
    elif image.device.type != "cpu":
        return result
    try:
        with no_dispatch(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
            real = op(*tree_map(_stand_in, args), **tree_map(_stand_in, dict(kwargs)))
    except (RuntimeError, TypeError):
        return result  # The CPU has no kernel for these types, or these numbers.
    steps = (real[0] if isinstance(result, tuple) else real).stride()
    if steps == tuple(map(example_size, image.stride())):
        return result
    strides = [
        math.prod(size for size, other in zip(image.shape, steps) if other < step) for step in steps
    ]
    if steps != tuple(map(example_size, strides)):
        return result
    image = run(aten.new_empty_strided.default, image, image.shape, strides)
    return (image, *result[1:]) if isinstance(result, tuple) else image


def _stand_in(value: object) -> object:
    if isinstance(value, torch.Tensor):
        sizes, strides = ([*map(example_size, each)] for each in (value.shape, value.stride()))
        room = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
        return torch.ones(room, dtype=value.dtype, device="cpu").as_strided(sizes, strides)
    if isinstance(value, torch.SymInt):
        return example_size(value)
    return 1.0 if isinstance(value, torch.SymFloat | torch.SymBool) else value
