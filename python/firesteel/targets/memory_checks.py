"""Where a program checks that its inputs still have their memory, which FSDP for one frees."""

import torch

from .._compat.ops.operators import is_operator
from ..ir.kernel import Kernel
from ..ir.plan import Allocate, Call, Plan, Ref, Step, View, leaves


def memory_checks(plan: Plan) -> dict[int, list[str]]:
    """Lists the inputs to check before a step, by its position.

    One check serves all steps up to a fallback with an effect, which may free or allocate memory.
    """
    checks: dict[int, dict[str, None]] = {}
    start = 0
    for position, step in enumerate(plan.steps):
        if isinstance(step, Call) and _may_resize(step):
            start = position + 1
            continue
        for name in sorted(_touched(plan, step)):
            if plan.buffers[name].source in ("input", "constant"):
                checks.setdefault(start, {})[name] = None
    return {position: list(names) for position, names in checks.items()}


def _may_resize(call: Call) -> bool:
    only_draws = is_operator(call.target) and torch.Tag.nondeterministic_seeded in call.target.tags
    return call.kind == "fallback" and not (call.pure or only_draws)


def _touched(plan: Plan, step: Step) -> set[str]:
    """Finds the buffers whose elements a step reads or writes."""
    if isinstance(step, Allocate):
        return {step.reuses} if step.reuses else set()
    if isinstance(step, Kernel):
        return {instr.attr.buffer for instr in step.accesses()}
    if not isinstance(step, Call):
        return set()
    name = step.target.__name__.partition(".")[0] if is_operator(step.target) else ""
    if name.startswith(("sym_", "new_")) or name.endswith("_like"):
        return set()
    arguments = [*leaves((step.args, step.kwargs))]
    # A ref may also be a sparse or a quantized tensor, whose sizes do not give its storage's.
    refs = [plan.buffers.get(x.name) for x in arguments if isinstance(x, Ref)]
    return {x.buffer for x in arguments if isinstance(x, View)} | {
        buffer.name
        for buffer in filter(None, refs)
        if buffer.dtype.is_complex
        or (buffer.dtype.is_floating_point and buffer.dtype.itemsize == 1)
    }
