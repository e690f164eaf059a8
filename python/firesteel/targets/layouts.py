"""The sizes and strides that a program gives each tensor that it allocates.

A CPU kernel takes only a pointer. So a tensor can have, from the start, the layout in which a
library or the caller will get it, and keep any layout while only kernels use it.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..ir.kernel import Index
from ..ir.layout import is_dense
from ..ir.plan import Allocate, Buffer, Call, Let, Plan, Ref, View, leaves, product
from ..ir.target import Launch


class Shape(NamedTuple):
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]


def shape_of(tensor: Buffer | View) -> Shape:
    return Shape(tensor.sizes, tensor.strides)


def tensor_shapes(plan: Plan, launches: Mapping[int, Launch]) -> dict[str, Shape]:
    """Chooses the layout of each allocated buffer."""
    wanted = _wanted(plan, launches)
    allocations = [step for step in plan.steps if isinstance(step, Allocate)]
    for step in reversed(allocations):
        # A size that is not a number may be unknown as yet when the memory is first allocated.
        if step.reuses and step.buffer in wanted and _is_static(wanted[step.buffer]):
            wanted.setdefault(step.reuses, wanted[step.buffer])
    shapes: dict[str, Shape] = {}
    for name, old in ((step.buffer, step.reuses) for step in allocations):
        inherited = shapes.get(old) if old else None
        shapes[name] = wanted.get(name) or inherited or shape_of(plan.buffers[old or name])
    return shapes


def _wanted(plan: Plan, launches: Mapping[int, Launch]) -> dict[str, Shape]:
    """Finds the layouts that matter. A buffer that is left out can have any."""
    as_planned = {name for name, buffer in plan.buffers.items() if buffer.device.type != "cpu"}
    shown = []
    for position, step in enumerate(plan.steps):
        if launch := launches.get(position):
            as_planned.update(() if launch.takes_addresses else launch.buffers)
        elif isinstance(step, Let):
            as_planned |= step.uses
        elif isinstance(step, Call):
            arguments = list(leaves((step.target, step.args, step.kwargs)))
            shown += arguments
            if step.kind != "library":
                as_planned.update(x.buffer for x in arguments if isinstance(x, View))
    shown += leaves(plan.outputs)
    as_planned.update(x.name for x in shown if isinstance(x, Ref))

    wanted = {}
    for view in shown:
        if isinstance(view, View):
            buffer = plan.buffers[view.buffer]
            if view == buffer.view():
                as_planned.add(view.buffer)
            elif view.buffer not in wanted and _is_all_of(view, buffer):
                wanted[view.buffer] = shape_of(view)
    return wanted | {n: shape_of(plan.buffers[n]) for n in as_planned if n in plan.buffers}


def _is_all_of(view: View, buffer: Buffer) -> bool:
    return (
        view.offset == 0
        and _is_static(shape_of(view))
        and view.numel == product(buffer.sizes)
        and is_dense(view.sizes, view.strides)
        and is_dense(buffer.sizes, buffer.strides)
    )


def _is_static(shape: Shape) -> bool:
    return all(isinstance(number, int) for number in (*shape.sizes, *shape.strides))
