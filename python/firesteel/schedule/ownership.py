"""Which buffers the plan may do with as it likes."""

from ..ir.plan import Call, Plan, reads, writes


def owned_buffers(plan: Plan, donated: frozenset[int]) -> set[str]:
    """Finds the buffers that nothing outside the plan can be holding, its outputs aside.

    A library call neither keeps nor aliases its arguments, and a collective keeps them only until
    its wait. Any other call might.
    """
    owned = {name for name, buffer in plan.buffers.items() if buffer.source == "temporary"}
    owned.update(plan.inputs[position] for position in donated)
    calls = [step for step in plan.steps if isinstance(step, Call)]
    for call in calls:
        if call.kind == "library":
            owned |= writes(call)
    waited = {name for call in calls if call.kind == "wait" for name in call.writes}
    for call in calls:
        is_settled = call.kind == "collective" and writes(call) <= waited
        if call.kind not in ("library", "wait") and not is_settled:
            owned -= reads(call)
    shared = {n for name, b in plan.buffers.items() if b.storage != name for n in (name, b.storage)}
    return (owned & plan.buffers.keys()) - shared
