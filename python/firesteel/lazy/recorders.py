"""The functions that the built-in manifest names."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._compat.ops.operators import schema_of
from .._compat.tensors.dispatch import OpOverload
from .errors import Rejected, Unrecordable
from .memory import Alias, owning, read, real, write
from .nodes import node_type
from .overlap import require_apart
from .record import readable, writable
from .run import current_trace, hold
from .state import lock
from .tensor import LazyTensor, rebind, wrap, wrap_view

aten = torch.ops.aten


def item(op: OpOverload, tensor: LazyTensor) -> complex:
    return real(tensor._alias).item()


def same_size(op: OpOverload, first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape


def same_view(op: OpOverload, tensor: LazyTensor) -> LazyTensor:
    return wrap_view(tensor._alias, tensor)


def unchanged(op: OpOverload, tensor: LazyTensor) -> LazyTensor:
    return tensor


def as_strided(
    op: OpOverload,
    tensor: LazyTensor,
    size: list[int],
    stride: list[int],
    storage_offset: int | None = None,
) -> LazyTensor:
    """Make a view that may reach past its operand, into the rest of the storage."""
    alias = tensor._alias
    offset = alias.layout.offset if storage_offset is None else storage_offset
    if alias.is_reinterpreted or len(size) != len(stride) or min((offset, *size, *stride)) < 0:
        raise Unrecordable("it is not a plain view of its storage")
    layout = alias.layout.restrided(size, stride, offset)
    if layout.end > alias.cell.layout.end:
        raise Unrecordable("it is not a plain view of its storage")
    if op is aten.as_strided.default:
        return wrap_view(Alias(alias.cell, layout), tensor)
    rebind(tensor, Alias(alias.cell, layout))
    return tensor


def copy(
    op: OpOverload, tensor: Tensor, source: Tensor | float, non_blocking: bool = False
) -> Tensor:
    target = writable(tensor)
    if not isinstance(source, Tensor):
        return tensor.fill_(source)
    shape = target.layout.shape
    pairs = zip(reversed(source.shape), reversed(shape))
    if source.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise Rejected("its source does not fit the tensor that it updates")
    with lock:
        trace = current_trace()
        alias = readable(source, trace)
        require_apart(target, [alias], elementwise=True)
        is_view = alias.layout is not alias.cell.layout
        write(target, trace, read(alias, trace), alias.layout, is_view)
    return tensor


def index_put(
    op: OpOverload,
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    return aten.index_put_.default(x, indices, values, accumulate)


def batch_norm(
    op: OpOverload,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    *settings: float,
) -> tuple[Tensor, ...]:
    """Record a functional batch norm, then the writes to its running statistics."""
    training, momentum, eps = settings
    if mean is None and variance is None and training:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *settings)
    if mean is None or variance is None:
        raise Unrecordable("it lacks a running statistic")
    operands = (x, weight, bias, mean, variance)
    if not training:
        return aten._native_batch_norm_legit_no_training.default(*operands, momentum, eps)
    writable(mean), writable(variance)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional.default(
        *operands, *settings
    )
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def draw_like(op: OpOverload, tensor: LazyTensor, *args: object, **kwargs: object) -> Tensor:
    """Draw random numbers that depend on no values at once, so that they are eager's."""
    layout = tensor._alias.layout
    blank = torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
    )
    return _held(op(blank, *args, **kwargs))


def draw_into(op: OpOverload, tensor: LazyTensor, *args: object, **kwargs: object) -> Tensor:
    writable(tensor)
    return tensor.copy_(draw_like(op, tensor, *args, **kwargs))


def dropout(op: OpOverload, x: LazyTensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if not x.is_floating_point():
        raise Unrecordable("its operand is not a float")
    mask = _held(op(x._alias.layout.zeros(), p, train)[1])
    scale = 1.0 if train is False else 0.0 if p == 1 else 1 / (1 - p)
    return x * mask * scale, mask


def _held(drawn: Tensor) -> LazyTensor:
    hold(drawn)
    return wrap(owning(drawn))


# Where a member's op has another name than the list's.
_MEMBER_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


def each_member(
    op: OpOverload, tensors: Sequence[Tensor], *args: object, **kwargs: object
) -> list[Tensor] | None:
    """Record a `_foreach` op as the plain op on each member."""
    name = schema_of(op).name.removeprefix("aten::_foreach_")
    stem = name.removesuffix("_")
    method = name.replace(stem, _MEMBER_NAMES.get(stem, stem))
    if stem in ("addcmul", "addcdiv") and isinstance(args[-1], Tensor):
        args = (*args[:-1], args[-1].tolist())
    if not tensors or any(isinstance(x, list) and len(x) != len(tensors) for x in args):
        raise Rejected("its lists differ in length")
    results = []
    for position, tensor in enumerate(tensors):
        members = [x[position] if isinstance(x, list) else x for x in args]
        if stem == "norm":
            options = dict(zip(("ord", "dtype"), members)) | kwargs
            results.append(torch.linalg.vector_norm(tensor, **options))
        elif stem in ("addcmul", "addcdiv") and len(members) == 3:
            results.append(getattr(tensor, method)(*members[:2], value=members[2]))
        else:
            results.append(getattr(tensor, method)(*members, **kwargs))
    return results if name == stem else None


def attention(
    record: Callable[..., object], op: OpOverload, *args: object, **kwargs: object
) -> object:
    if (dict(zip(node_type(op).positional_names, args)) | kwargs).get("dropout_p"):
        raise Unrecordable("it draws random numbers")
    return record(*args, **kwargs)


def conversion(
    record: Callable[..., object], op: OpOverload, tensor: Tensor, **options: object
) -> object:
    if options.get("pin_memory"):
        raise Unrecordable("it pins memory")
    # Nothing waits for a copy that would outlive the trace's run.
    options.pop("non_blocking", None)
    return record(tensor, **options)
