"""The common form of ops that send values to computed places: fill the result, then scatter."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch

from .._core.index import evaluate, proves_le
from ..ir.collisions import commutes
from ..ir.dtypes import Number, compute_type
from ..ir.kernel import Index
from ..ir.math import apply, maximum, where
from ..ir.ops import IDENTITIES
from ..ir.plan import View, product
from ..ir.value import Value
from .draft import Decline, TensorOrScalar
from .loop import Loop, both
from .op import Op
from .shapes import at_least_1d, like_result


class Sent(NamedTuple):
    """What one point of a loop sends, and where to."""

    loop: Loop
    coordinates: Sequence[Index]
    value: Value
    mask: Value | None = None


# Starts a kernel whose inner dims are those along which points may meet.
Sender = Callable[[], Sent]

_ON_BOOLS = {"add": "maximum", "mul": "minimum"}
# A GPU that takes a row's points in turn waits for memory at each. That is bearable if the row is
# short, or if there are so many rows that the waits overlap.
_LONGEST_SERIAL_ROW = 128
_ENOUGH_SERIAL_ROWS = 1 << 15


def scattered(
    op: Op,
    initial: TensorOrScalar,
    send: Sender,
    combine: str | None = None,
    include_self: bool = True,
) -> View:
    """Computes the op's result: `initial`, a tensor or a number, combined with all that is sent.

    `combine` is a scatter's, or "mean". Without it the last value wins.
    """
    result = op.output()
    averages = combine == "mean"
    combine = "add" if averages else combine
    dtype = result.dtype
    if combine is not None:
        # Scatters do no arithmetic on bools or narrow floats.
        dtype = torch.uint8 if dtype is torch.bool else compute_type(dtype)
        combine = _ON_BOOLS.get(combine, combine) if result.dtype is torch.bool else combine
    target = result if dtype is result.dtype and not averages else like_result(op, dtype)
    op.copy(target, initial)
    if isinstance(initial, View):
        send = partial(_only_in_range, send)
    if combine is not None and not include_self:
        _scatter(op, target, send(), None, IDENTITIES[combine](dtype))
    _scatter(op, target, send(), combine)
    if averages:
        counts = op.copy(like_result(op, torch.int64), int(include_self))
        _scatter(op, counts, send(), "add", 1)
        loop = op.loop()
        return loop.write(_mean(loop.read(target), maximum(loop.read(counts), 1)))
    return result if target is result else op.copy(result, target)


def summed_repeatably(op: Op, initial: TensorOrScalar, send: Sender) -> View:
    """Scatters with "add", for an op whose CUDA kernel gives the same bits at every run.

    Float atomics add in no fixed order, so on a GPU such an op is left to that kernel.
    """
    if op.device.type == "cuda" and op.output().dtype.is_floating_point:
        raise Decline
    return scattered(op, initial, send, "add")


def _only_in_range(send: Sender) -> Sent:
    """Masks bad indices out, since the target may become the caller's tensor."""
    sent = send()
    masks = [mask for mask in (sent.mask, *sent.loop.in_range) if mask is not None]
    return sent._replace(mask=reduce(both, masks)) if masks else sent


def _scatter(
    op: Op, target: View, sent: Sent, combine: str | None, number: Number | None = None
) -> None:
    if _leaves_gpu_idle(op, sent.loop, combine, target.dtype):
        raise Decline
    value = sent.value if number is None else sent.loop.value(number, target.dtype)
    sent.loop.scatter(at_least_1d(target), value, sent.coordinates or [0], combine, sent.mask)


def _leaves_gpu_idle(op: Op, loop: Loop, combine: str | None, dtype: torch.dtype) -> bool:
    """Whether ATen's kernel is quicker. It sorts the indices, or has atomics for more cases."""
    if not op.runs_on.scatters_with_atomics:
        return False
    if commutes(combine, dtype, torch.are_deterministic_algorithms_enabled()):
        return False
    rows = evaluate(product([loop.sizes[dim] for dim in loop.outer_dims]), op.draft.sizes.hints)
    return rows < _ENOUGH_SERIAL_ROWS and not proves_le(loop.row_length, _LONGEST_SERIAL_ROW)


def _mean(total: Value, count: Value) -> Value:
    if total.dtype.is_floating_point:
        return total / count.to(total.dtype)
    total = total.to(torch.int64)
    quotient = apply("quot", total, count)
    return where(quotient * count > total, quotient - 1, quotient)
