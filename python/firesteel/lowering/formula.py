"""A graph of scalars, such as attention's `score_mod`, as the body of one kernel with no loops."""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import GraphModule

from .._compat.aot.retracing import retrace
from ..ir.attention import RESULT
from ..ir.body import Body, pruned
from ..ir.kernel import Access, Instr, Kernel
from ..ir.plan import Argument, Let, View, leaves
from .decompositions import decompositions
from .draft import Decline, Scalar
from .op import Op


def formula_of(
    op: Op,
    gm: GraphModule,
    scalars: Mapping[str, torch.dtype],
    captured: Sequence[Argument],
    examples: Sequence[object],
    result: torch.dtype,
) -> Kernel:
    """Lowers a graph's first result as a formula. It takes the scalars, then what it captured."""
    draft, like = op.draft, next(leaves(op.example))
    op.flush()
    # Traced afresh, since torch gives scores the type of the query, but computes them in float32.
    given = [like.new_empty((), dtype=dtype) for dtype in scalars.values()]
    traced = retrace(lambda *args: next(leaves(gm(*args))), [*given, *examples], decompositions())
    traced.graph.eliminate_dead_code()
    arguments = [op.temporary((), dtype) for dtype in scalars.values()]
    start, outside = len(draft.steps), set(draft.buffers)
    (value,) = draft.inline(traced, [*arguments, *captured])
    if not isinstance(value, View | Scalar):
        raise Decline
    output = op.copy(op.temporary((), result), value)
    op.flush()
    steps = [step for step in draft.steps[start:] if not isinstance(step, Let)]
    if not all(isinstance(step, Kernel) and not step.loops for step in steps):
        raise Decline  # They stay behind as dead code.
    draft.steps[start:] = [step for step in draft.steps[start:] if isinstance(step, Let)]

    body = Body()
    names = {view.buffer: name for view, name in zip(arguments, scalars)}
    stored: dict[Access, int] = {}

    def emit(instr: Instr) -> int:
        if instr.op in ("scalar", "scatter") or (instr.op == "load" and instr.args):
            raise Decline
        if instr.op == "store":
            if len(instr.args) > 1:
                raise Decline
            stored[instr.attr] = instr.args[0]
            return instr.args[0]
        if instr.op == "load" and instr.attr in stored:
            return stored[instr.attr]
        if instr.op == "load":
            buffer = instr.attr.buffer
            if buffer not in outside and buffer not in draft.constants:
                raise Decline
            instr = instr._replace(attr=instr.attr._replace(buffer=names.get(buffer, buffer)))
        return body.add(instr)

    for step in steps:
        assert isinstance(step, Kernel)
        body.splice(step.body, emit=emit)
    body.add(Instr("store", result, (stored[Access(output.buffer, 0)],), Access(RESULT, 0)))
    return Kernel((), (), pruned(body.instrs), op.device)
