"""The kernels that are not loop nests of the IR. A plan holds them as calls."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..._compat.gpu.cuda import matmul_may_use_tf32
from ...context.options import Options
from ...ir.attention import Attention
from ...ir.plan import Call, Plan
from ...ir.target import KernelTable, Target
from .batching import batch_equal_kernels
from .matmul_choice import choose_matmuls


def with_own_kernels(
    plan: Plan,
    options: Options,
    compiled: KernelTable,
    target: Target,
    serves: Callable[[torch.device], bool],
) -> Plan:
    plan = _with_attention(plan, compiled)
    if options.check_kernels:
        return plan
    plan = batch_equal_kernels(plan, compiled, serves)
    # Which matmul wins can change from run to run, and with it the order of sums.
    if options.mode.startswith("max-autotune") and not torch.are_deterministic_algorithms_enabled():
        plan = choose_matmuls(plan, target, compiled, serves)
    return plan


def _with_attention(plan: Plan, compiled: KernelTable) -> Plan:
    steps = list(plan.steps)
    for position, step in enumerate(steps):
        if isinstance(step, Call) and isinstance(attention := step.target, Attention):
            from .attention import compile_attention

            key = attention, matmul_may_use_tf32()
            generated = compiled[key] = compiled.get(key) or compile_attention(attention)
            steps[position] = replace(step, target=generated.kernel, code=generated.text)
    return replace(plan, steps=tuple(steps))
