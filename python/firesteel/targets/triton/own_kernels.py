"""The kernels that are not loop nests of the IR. A plan holds them as calls."""

from dataclasses import replace

from ..._compat.gpu.cuda import matmul_may_use_tf32
from ...context.options import Options
from ...ir.attention import Attention
from ...ir.plan import Call, Plan
from ...ir.target import KernelTable, Serves
from .batching import batch_equal_kernels


def with_own_kernels(plan: Plan, options: Options, compiled: KernelTable, serves: Serves) -> Plan:
    plan = _with_attention(plan, compiled, serves)
    return plan if options.check_kernels else batch_equal_kernels(plan, compiled, serves)


def _with_attention(plan: Plan, compiled: KernelTable, serves: Serves) -> Plan:
    steps = list(plan.steps)
    for position, step in enumerate(steps):
        if (
            isinstance(step, Call)
            and isinstance(attention := step.target, Attention)
            and serves(attention.tensors[0].device)
        ):
            from .attention import AttentionWriter, compile_attention
            from .dense_attention import DenseAttentionWriter

            key = attention, matmul_may_use_tf32()
            writer = DenseAttentionWriter if attention.mask is None else AttentionWriter
            generated = compiled[key] = compiled.get(key) or compile_attention(attention, writer)
            steps[position] = replace(step, target=generated.kernel, code=generated.text)
    return replace(plan, steps=tuple(steps))
