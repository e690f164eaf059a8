"""Compiles the calls whose target is a description of a kernel."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from .._compat.cuda import matmul_may_use_tf32
from ..ir.attention import Attention
from ..ir.plan import Call, Plan


def compile_calls(plan: Plan, compiled: dict[Hashable, Any]) -> tuple[Plan, dict[str, str]]:
    """The plan with kernels for targets, and the generated text of each by a name."""
    steps, texts = list(plan.steps), {}
    for position, step in enumerate(steps):
        if isinstance(step, Call) and isinstance(attention := step.target, Attention):
            from .triton.attention import compile_attention

            if (key := (attention, matmul_may_use_tf32())) not in compiled:
                compiled[key] = compile_attention(attention)
            steps[position] = replace(step, target=compiled[key].kernel)
            texts[f"flex_attention_{attention.part}_{position}"] = compiled[key].text
    return replace(plan, steps=tuple(steps)), texts
