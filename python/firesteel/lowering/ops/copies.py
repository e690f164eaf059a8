"""Copies, conversions and writes in place."""

from ...ir.plan import Argument, View
from ..draft import TensorOrScalar
from ..numbers import require_fill
from ..op import Family, Op

lowers = Family()


@lowers("clone", "lift_fresh_copy", "prims::convert_element_type", "prims::clone", "_to_copy")
def convert(op: Op, source: View, *args: Argument, **kwargs: Argument) -> Argument:
    if source.device != op.device or kwargs.get("pin_memory"):
        return op.call("glue", op.target, source, *args, **kwargs)
    return op.copy(op.output(), source)


@lowers("copy", "fill")
def overwritten(op: Op, like: View, source: TensorOrScalar, non_blocking: bool = False) -> Argument:
    if isinstance(source, View) and source.device != like.device and source.rank:
        return op.call("glue", op.target, like, source, non_blocking)
    require_fill(op, source, like)
    return op.copy(op.output(), source)


@lowers("copy_", "fill_")
def overwrite(op: Op, target: View, source: TensorOrScalar, non_blocking: bool = False) -> Argument:
    if isinstance(source, View):
        if source.device != target.device and source.rank:
            return op.call("glue", op.target, target, source, non_blocking)
        buffers = op.draft.buffers
        if buffers[source.buffer].storage == buffers[target.buffer].storage:
            source = op.copy(op.temporary(source.sizes, source.dtype), source)
    require_fill(op, source, target)
    return op.copy(target, source)
