"""Kernels that are not loop nests of the IR. A plan holds them as calls."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._compat.cuda import matmul_may_use_tf32
from ..ir.attention import Attention
from ..ir.plan import Call, Plan
from ..options import Options


def late_passes(
    plan: Plan, options: Options, compiled: dict[Hashable, Any], texts: dict[str, str]
) -> list[Callable[[Plan], Plan]]:
    """Those that replace scheduled steps with such calls. `texts` gains what they generate."""
    on_gpu = any(buffer.device.type == "cuda" for buffer in plan.buffers.values())
    if options.check_kernels:
        return []
    if options.target == "llvm" or not (on_gpu or options.target == "triton"):
        from .llvm.matmul import use_own_matmul

        return [use_own_matmul]
    from .triton.batching import batch_foreach
    from .triton.matmul_choice import choose_matmuls

    # Which matmul wins can change from run to run, and with it the order of sums.
    tunes = (
        options.mode.startswith("max-autotune") and not torch.are_deterministic_algorithms_enabled()
    )
    passes = [batch_foreach, choose_matmuls] if tunes else [batch_foreach]
    return [partial(each, options=options, compiled=compiled, texts=texts) for each in passes]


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
