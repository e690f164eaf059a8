"""Drops the steps, and the stores, whose results nothing uses."""

from dataclasses import replace

from ..ir.body import pruned
from ..ir.kernel import WRITES, Kernel
from ..ir.plan import Call, Contraction, Plan, Step, names_in, reads, writes


def remove_dead_code(plan: Plan) -> Plan:
    live = {plan.storage(name) for name in (*plan.inputs, *plan.constants, *names_in(plan.outputs))}
    # Whoever is handed a buffer may keep it, and look at it later.
    for step in plan.steps:
        if isinstance(step, Call) and not step.pure:
            live.update(map(plan.storage, reads(step)))
    used = names_in(plan.outputs)
    kept: list[Step] = []
    for step in reversed(plan.steps):
        if isinstance(step, Kernel):
            step = _without_dead_stores(plan, step, live)
            if not step.body:
                continue
            used |= writes(step)
        elif isinstance(step, Contraction):
            if live.isdisjoint(map(plan.storage, writes(step))):
                continue
        elif (
            isinstance(step, Call)
            and step.pure
            and used.isdisjoint(writes(step))
            and live.isdisjoint(map(plan.storage, step.writes))
        ):
            continue
        read = reads(step)
        used |= read
        live.update(map(plan.storage, read))
        kept.append(step)
    return replace(plan, steps=tuple(reversed(kept)))


def _without_dead_stores(plan: Plan, kernel: Kernel, live: set[str]) -> Kernel:
    effects = [
        (at, instr.op == "check" or plan.storage(instr.attr.buffer) in live)
        for at, instr in enumerate(kernel.body)
        if instr.op == "check" or instr.op in WRITES
    ]
    if all(is_live for _, is_live in effects):
        return kernel
    return replace(kernel, body=pruned(kernel.body, [at for at, is_live in effects if is_live]))
