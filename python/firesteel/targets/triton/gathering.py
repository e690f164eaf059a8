"""Brings together equal kernels that are shorter than their launch, such as autocast's of weights.

Those that read only inputs move up, and those whose results are only returned move down.
"""

from collections import Counter
from collections.abc import Hashable

from ...ir.kernel import Kernel, signature
from ...ir.plan import Call, Plan, Step, reads, writes
from ..sharing import without_length
from .indexing import narrow_conditions

# What a kernel writes, or reads, then lives longer. This bounds by how many bytes for each group.
_MOST_BYTES = 96 << 20


def gather_small_kernels(plan: Plan) -> tuple[list[Step], set[int]]:
    """Returns the steps in their new order, and the `id` of each that is now beside its like."""
    storage = plan.storage
    writers = Counter(storage(name) for step in plan.steps for name in writes(step))
    last_write = {storage(name): at for at, step in enumerate(plan.steps) for name in writes(step)}
    read = {storage(name) for step in plan.steps for name in reads(step)}
    groups: list[tuple[bool, list[int]]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}  # For each family, a group and its bytes.
    for at, step in enumerate(plan.steps):
        if isinstance(step, Call) and not step.pure:
            filling.clear()
        if not isinstance(step, Kernel) or not is_flat(step):
            continue
        sources, targets = ({*map(storage, names(step))} for names in (reads, writes))
        if any(plan.buffers[name].source != "temporary" or writers[name] > 1 for name in targets):
            continue
        moves_up = all(plan.buffers[n].source == "input" and not writers[n] for n in sources)
        moves_down = read.isdisjoint(targets) and all(last_write.get(n, -1) < at for n in sources)
        lasting = [i for i in step.accesses() if i.op == ("store" if moves_up else "load")]
        size = plan.hint(step.points) * sum(instr.dtype.itemsize for instr in lasting)
        if not (moves_up or moves_down) or size > _MOST_BYTES // 2:
            continue
        family = moves_up, without_length(step).kernel
        group, total = filling.get(family, ([], _MOST_BYTES + 1))
        if total + size > _MOST_BYTES:
            group, total = [], 0
            groups.append((moves_up, group))
        group.append(at)
        filling[family] = group, total + size
    place = {at: group[0 if up else -1] for up, group in groups if len(group) > 1 for at in group}
    order = sorted(range(len(plan.steps)), key=lambda at: place.get(at, at))
    return [plan.steps[at] for at in order], {id(plan.steps[at]) for at in place}


def is_flat(kernel: Kernel) -> bool:
    """Whether it is a plain map over one loop of a fixed length."""
    _, sizes, scalars = signature(kernel)
    if len(kernel.outer) > 1 or kernel.inner or sizes or scalars:
        return False
    is_plain = not any(instr.op in ("check", "scatter") for instr in kernel.body)
    return is_plain and narrow_conditions(kernel, ()) == ()
