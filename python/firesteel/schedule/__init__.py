"""From a plan with a kernel for each op to one that is quick to run. Each pass is plan to plan."""

from ..ir.plan import Plan
from .copies import remove_copies
from .dead_code import remove_dead_code
from .fuse import fuse
from .inline import inline_producers
from .loops import arrange_loops
from .memory import plan_memory
from .split import split_long_rows


def schedule(plan: Plan, donated: frozenset[int] = frozenset()) -> Plan:
    """`donated` gives the positions of the inputs that may be overwritten."""
    plan = remove_dead_code(plan)
    plan = remove_dead_code(inline_producers(plan))
    plan = remove_copies(plan, donated)
    plan = remove_dead_code(fuse(plan))
    plan = remove_dead_code(split_long_rows(arrange_loops(plan)))
    return plan_memory(plan, donated)
