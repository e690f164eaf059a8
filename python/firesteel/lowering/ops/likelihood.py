"""The negative log likelihood of class targets, and its gradient."""

from collections.abc import Sequence

import torch

from ...ir.kernel import Failure, Index
from ...ir.math import where
from ...ir.plan import View
from ...ir.value import Value
from ..loop import Loop
from ..op import Family, Op
from ..shapes import position_type, require_sizes, unsqueezed

lowers = Family()

_NONE, _MEAN, _SUM = range(3)
_BAD_TARGET = Failure("IndexError", "a target is out of bounds")


def _batched(op: Op, x: View, target: View, weight: View | None) -> tuple[View, View]:
    """Give the scores and the targets with a batch dim first and the classes second."""
    if x.rank == 1:
        x, target = unsqueezed(x, 0), target if target.rank else unsqueezed(target, 0)
    require_sizes(op, target.sizes, x.sizes[:1] + x.sizes[2:])
    if weight is not None:
        require_sizes(op, weight.sizes, x.sizes[1:2])
    return x, target


def _label(loop: Loop, target: View, at: Sequence[Index], ignored: Index) -> tuple[Value, Value]:
    """Read the class, which is 0 if it does not count, and whether it counts."""
    label = loop.load(target, at).to(torch.int64)
    counts = label != ignored
    return where(counts, label, 0), counts


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    op: Op, x: View, target: View, weight: View | None, reduction: int, ignore_index: Index
) -> tuple[View, View]:
    reduces = reduction != _NONE or x.rank == 1
    x, target = _batched(op, x, target, weight)
    loop = op.loop(target.sizes, inner=range(target.rank) if reduces else ())
    label, counts = _label(loop, target, loop.index, ignore_index)
    chosen = loop.checked(label, x.sizes[1], _BAD_TARGET)
    loss = -loop.load(x, [loop.index[0], chosen, *loop.index[1:]])
    share = loss.like(1) if weight is None else loop.load(weight, [chosen]).to(loss.dtype)
    loss = where(counts, loss if weight is None else loss * share, 0)
    if not reduces:
        return loop.write(loss, 0), op.copy(op.output(1), 0)
    loss, total = loop.sum(loss), loop.sum(where(counts, share, 0))
    return loop.write(loss / total if reduction == _MEAN else loss, 0), loop.write(total, 1)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    op: Op,
    grad: View,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignore_index: Index,
    total_weight: View,
) -> View:
    """Map over all the classes, so that it fuses into the gradient of the log softmax."""
    per_sample = reduction == _NONE and x.rank > 1
    result = op.output() if x.rank > 1 else unsqueezed(op.output(), 0)
    x, target = _batched(op, x, target, weight)
    if per_sample:
        require_sizes(op, grad.sizes, target.sizes)
    loop = op.loop(x.sizes)
    sample, this_class, *place = loop.index
    label, counts = _label(loop, target, [sample, *place], ignore_index)
    slope = -loop.load(grad, [sample, *place] if per_sample else [0] * grad.rank)
    if reduction == _MEAN:
        slope = slope / loop.load(total_weight, [0] * total_weight.rank).to(slope.dtype)
    if weight is not None:
        slope = slope * loop.load(weight, [this_class]).to(slope.dtype)
    is_label = label.to(position_type(x.sizes[1])) == this_class
    loop.store(result, where(is_label, where(counts, slope, 0), 0))
    return op.output()
