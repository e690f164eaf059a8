"""From a plan with a kernel for each op to one that is quick to run. Each pass is plan to plan."""

from ..ir.plan import Plan
from .dead_code import remove_dead_code
from .memory import plan_memory


def schedule(plan: Plan, donated: frozenset[int] = frozenset()) -> Plan:
    """`donated` gives the positions of the inputs that may be overwritten."""
    plan = remove_dead_code(plan)
    return plan_memory(plan, donated)
