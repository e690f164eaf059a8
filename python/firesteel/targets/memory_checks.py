"""Where a launcher checks that its inputs still have their memory, which FSDP for one frees."""

from .._compat.operators import is_operator
from ..ir.kernel import Kernel
from ..ir.plan import Allocate, Call, Plan, Step, View, leaves


def memory_checks(plan: Plan) -> dict[int, list[str]]:
    """By the position of a step: the inputs to check before it.

    One check serves all steps up to a fallback with an effect, which may free or allocate memory.
    """
    checks: dict[int, dict[str, None]] = {}
    start = 0
    for position, step in enumerate(plan.steps):
        if isinstance(step, Call) and step.kind == "fallback" and not step.pure:
            start = position + 1
            continue
        for name in sorted(_touched(step)):
            if plan.buffers[name].source in ("input", "constant"):
                checks.setdefault(start, {})[name] = None
    return {position: list(names) for position, names in checks.items()}


def _touched(step: Step) -> set[str]:
    """The buffers whose elements it reads or writes."""
    if isinstance(step, Allocate):
        return {step.reuses} if step.reuses else set()
    if isinstance(step, Kernel):
        return {instr.attr.buffer for instr in step.accesses()}
    if not isinstance(step, Call):
        return set()
    name = step.target.__name__.partition(".")[0] if is_operator(step.target) else ""
    if name.startswith(("sym_", "new_")) or name.endswith("_like"):
        return set()
    return {x.buffer for x in leaves((step.args, step.kwargs)) if isinstance(x, View)}
