"""Computes a buffer's elements where they are read, so that it need not exist."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from .._core.index import variables
from ..ir.body import Body, needed
from ..ir.kernel import WRITES, Index, Instr, Kernel, index_of, mask_of
from ..ir.layout import Layout, layout_of
from ..ir.plan import Plan, Step, names_in, product, reads, writes
from .masking import selected, under_mask
from .size import is_small, is_too_large, size_of

# These bound the time to copy a formula into its readers, and the buffers that it keeps alive.
_LARGEST_FORMULA = 128
_MOST_LOADS = 8
# Arithmetic that costs less than storing an element and loading it again.
_CHEAPER_THAN_MEMORY = 16


class _Formula(NamedTuple):
    """How a kernel computes each element of a buffer."""

    kernel: Kernel
    positions: list[int]  # What the value needs; the last is the value.
    address: Index
    layout: Layout
    sources: frozenset[str]  # The storages that it loads.
    step: int


def inline_producers(plan: Plan) -> Plan:
    """Leaves the producers in place; those that nothing reads any more are dead code."""
    writers: Counter[str] = Counter()
    evaluations: Counter[str] = Counter()
    stored = {plan.storage(name) for name in names_in(plan.outputs)}
    for step in plan.steps:
        writers.update(map(plan.storage, writes(step)))
        if isinstance(step, Kernel):
            points = plan.hint(step.points)
            for instr in step.body:
                if instr.op == "load":
                    evaluations[instr.attr.buffer] += points
        else:
            stored.update(map(plan.storage, reads(step)))

    formulas: dict[str, _Formula] = {}
    last_write: dict[str, int] = {}
    steps: list[Step] = []
    for position, step in enumerate(plan.steps):
        if isinstance(step, Kernel):
            loaded = {instr.attr.buffer for instr in step.body if instr.op == "load"}
            usable = {
                name: formula
                for name in loaded
                if (formula := formulas.get(name))
                and all(last_write.get(source, -1) < formula.step for source in formula.sources)
            }
            step = _expanded(plan, step, usable) if usable else step
            for name, formula in _formulas(plan, step, position):
                repeats = evaluations[name] / max(plan.hint(step.points), 1)
                if writers[name] == 1 and _pays(plan, formula, repeats, name in stored):
                    formulas[name] = formula
        last_write.update(dict.fromkeys(map(plan.storage, writes(step)), position))
        steps.append(step)
    return replace(plan, steps=tuple(steps))


def _formulas(plan: Plan, kernel: Kernel, step: int) -> list[tuple[str, _Formula]]:
    """Finds a formula for each temporary that the kernel fills whole, one element at each point."""
    # A reader might skip the very element whose check fails.
    if kernel.inner or any(instr.op == "check" for instr in kernel.body):
        return []
    stores = [instr for instr in kernel.body if instr.op == "store"]
    counts = Counter(store.attr.buffer for store in stores)
    found = []
    for store in stores:
        buffer = plan.buffers[store.attr.buffer]
        whole = mask_of(store) is None and product(buffer.sizes) == kernel.points
        if buffer.source != "temporary" or not whole or counts[buffer.name] > 1:
            continue
        if layout := layout_of(store.attr.index, kernel.outer):
            positions = needed(kernel.body, store.args)
            loads = [kernel.body[at] for at in positions if kernel.body[at].op == "load"]
            sources = frozenset(plan.storage(load.attr.buffer) for load in loads)
            formula = _Formula(kernel, positions, store.attr.index, layout, sources, step)
            found.append((buffer.name, formula))
    return found


def _pays(plan: Plan, formula: _Formula, repeats: float, stored_anyway: bool) -> bool:
    """Whether inlining gains, if each element is then computed `repeats` times."""
    instrs = [formula.kernel.body[at] for at in formula.positions]
    loads = [instr for instr in instrs if instr.op == "load"]
    cost = size_of(instrs)
    if cost > _LARGEST_FORMULA or len(formula.sources) > _MOST_LOADS:
        return False
    if not all(is_small(index) for index in map(index_of, instrs) if index is not None):
        return False
    if stored_anyway:
        return not loads and cost <= 2
    if repeats <= 1:
        return True
    # Computing it again must not read more than reading it would.
    loops = set(formula.kernel.outer)
    size = sum(load.dtype.itemsize for load in loads if loops <= variables(load.attr.index))
    cheap = cost <= 2 or cost * (repeats - 1) <= _CHEAPER_THAN_MEMORY
    # A residual sum of float32 and a narrow float is less to read again than to write and read.
    is_mixed = {load.dtype.itemsize for load in loads if load.dtype.is_floating_point} == {2, 4}
    return cheap and size <= instrs[-1].dtype.itemsize + 2 * (is_mixed and repeats <= 3)


def _expanded(plan: Plan, kernel: Kernel, formulas: dict[str, _Formula]) -> Kernel:
    body = Body()
    origins: dict[str, None] = {}

    def emit(instr: Instr) -> int:
        formula = formulas.get(instr.attr.buffer) if instr.op == "load" else None
        if formula is None or is_too_large(body.instrs):
            return body.add(instr)
        origins.update(dict.fromkeys(formula.kernel.origins))
        address, mask = instr.attr.index, mask_of(instr)
        point = None if address == formula.address else formula.layout.point_at(address)
        masked = None if mask is None else under_mask(body, mask)
        moved = body.splice(formula.kernel.body, point, masked, formula.positions)
        return selected(body, mask, moved[formula.positions[-1]])

    body.splice(kernel.body, emit=emit)
    result = replace(kernel, body=tuple(body.instrs), origins=(*origins, *kernel.origins))
    if overwritten := _read_elsewhere_than_written(plan, result):
        safe = {name: f for name, f in formulas.items() if f.sources.isdisjoint(overwritten)}
        return _expanded(plan, kernel, safe) if 0 < len(safe) < len(formulas) else kernel
    return result


def _read_elsewhere_than_written(plan: Plan, kernel: Kernel) -> set[str]:
    """Returns the storages in which a point could load what another has already overwritten."""
    loads: dict[str, set[object]] = {}
    for instr in kernel.body:
        if instr.op == "load":
            loads.setdefault(plan.storage(instr.attr.buffer), set()).add(instr.attr)
    return {
        storage
        for instr in kernel.body
        if instr.op in WRITES
        and (storage := plan.storage(instr.attr.buffer)) in loads
        and (instr.op == "scatter" or loads[storage] != {instr.attr})
    }
