"""Functional collectives. Each is a call that starts it, and one that waits for it.

The wait is declared to write the result and to read the operands. So every pass sees that the
result is not there before it, and that the operands are in use until then.
"""

import torch

from ..._compat.ops.operators import operator_name
from ...ir.plan import Argument, Call, Ref, View, reads, writes
from ...runtime.collectives import wait
from ..calls import buffer_name
from ..op import Family, Op
from ..shapes import contiguous, is_contiguous

lowers = Family()


def _named(*names: str) -> list[str]:
    return [f"_c10d_functional::{name}" for name in names]


@lowers(
    *_named("all_gather_into_tensor", "all_gather_into_tensor_coalesced", "all_reduce_coalesced"),
    *_named("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced", "all_to_all_single"),
    *_named("gather", "reduce", "scatter"),
    "_dtensor::shard_dim_alltoall",
)
def start(op: Op, operands: Argument, *args: Argument, **kwargs: Argument) -> Argument:
    return op.call("collective", op.target, _contiguous(op, operands), *args, **kwargs)


@lowers(*_named("all_reduce", "broadcast"))
def start_in_place(op: Op, x: Argument, *args: Argument, **kwargs: Argument) -> Argument:
    """Works on a copy, which the scheduler drops when nothing reads the operand again."""
    if not isinstance(x, View) or not is_contiguous(result := op.output()):
        return start(op, x, *args, **kwargs)
    op.copy(result, x)
    target = getattr(torch.ops._c10d_functional, f"{op.target.overloadpacket.__name__}_").default
    name, written = operator_name(op.target), frozenset({result.buffer})
    op.emit(
        Call(target, (result, *args), kwargs, None, "collective", name, written, False, _own(op))
    )
    return result


@lowers(*_named("wait_tensor"))
def wait_for_one(op: Op, x: Argument) -> Argument:
    return _waited(op, x, None)


@lowers(*_named("wait_tensors"))
def wait_for_several(op: Op, tensors: list[Argument]) -> list[Argument]:
    return [_waited(op, x, position) for position, x in enumerate(tensors)]


def _waited(op: Op, x: Argument, position: int | None) -> Argument:
    name = buffer_name(x)
    assert name is not None
    # By name alone: making a view may check the layout, and mend it with a copy, too soon.
    tensors = tuple(map(Ref, [name, *_operands_behind(op, name)]))
    label = operator_name(op.target)
    op.emit(Call(wait, tensors, {}, None, "wait", label, frozenset({name}), False, _own(op)))
    if isinstance(x, View) and not x.has_strides((traced := op.output(position)).strides):
        return op.copy(traced, x)
    return x


def _operands_behind(op: Op, result: str) -> list[str]:
    """Lists what the collective which fills `result` reads, if this plan started it."""
    buffers = op.draft.buffers
    storage = buffers[result].storage
    for step in reversed(op.draft.steps) if buffers[storage].source != "input" else ():
        if storage in writes(step):
            if isinstance(step, Call) and step.kind == "collective":
                return sorted((reads(step) & buffers.keys()) - {result})
            if not isinstance(step, Call) or step.kind != "wait":
                break
    return []


def _contiguous(op: Op, value: Argument) -> Argument:
    if isinstance(value, list | tuple):
        return [_contiguous(op, item) for item in value]
    return contiguous(op, value) if isinstance(value, View) else value


def _own(op: Op) -> tuple[str]:
    return (op.node.name,)
