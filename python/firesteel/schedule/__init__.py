"""From a plan with a kernel for each op to one that is quick to run. Each pass is plan to plan."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from ..ir.plan import Plan
from ..ir.target import Targets
from .collectives import overlap_collectives
from .contractions import fuse_epilogues, fuse_operands
from .copies import remove_copies, update_in_place
from .dead_code import remove_dead_code
from .fuse import fuse
from .inline import inline_producers
from .loops import arrange_loops
from .memory import plan_memory
from .order import lower_the_peak
from .row_groups import group_rows
from .split import split_long_rows

Rewrite = Callable[[Plan], Plan]


def schedule(
    plan: Plan, targets: Targets, donated: frozenset[int] = frozenset(), *late: Rewrite
) -> Plan:
    """Runs every pass. `donated` gives the positions of the inputs that may be overwritten.

    `late` are a target's own passes. They see the final kernels, before memory is planned.
    """
    return deque(stages(plan, targets, donated, *late), maxlen=1).pop()


def stages(plan: Plan, targets: Targets, donated: frozenset[int], *late: Rewrite) -> Iterator[Plan]:
    """Yields the plan after each pass."""
    rewrites: tuple[Rewrite, ...] = (
        remove_dead_code,
        partial(update_in_place, donated=donated),
        inline_producers,
        remove_dead_code,
        partial(remove_copies, donated=donated),
        partial(fuse_operands, targets=targets),
        fuse,
        remove_dead_code,
        overlap_collectives,
        arrange_loops,
        partial(group_rows, targets=targets),
        partial(split_long_rows, targets=targets),
        partial(fuse_epilogues, targets=targets),
        partial(lower_the_peak, donated=donated),
        *late,
        partial(plan_memory, donated=donated),
    )
    for rewrite in rewrites:
        yield (plan := rewrite(plan))
